# Completes smcrun's flags, and after them the command as if it stood alone.
_smcrun() {
	local i word=${COMP_WORDS[COMP_CWORD]}
	for ((i = 1; i <= COMP_CWORD; i++)); do
		case ${COMP_WORDS[i]} in
		-r | --rcvbuf | -t | --sndbuf | -x | --exclude | --dir) ((i < COMP_CWORD && i++)) ;;
		=) ((i++)) ;;
		-*) ;;
		*) _command_offset "$i"; return ;;
		esac
	done
	case ${COMP_WORDS[COMP_CWORD - 1]} in
	--dir) _filedir -d ;;
	*) mapfile -t COMPREPLY < <(compgen -W '--debug --rcvbuf --sndbuf --dir --exclude --smcr --require --help --version' -- "$word") ;;
	esac
}
complete -F _smcrun smcrun
