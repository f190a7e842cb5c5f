#compdef smcrun
_arguments -S \
	{-d,--debug}'[say what becomes of each connection]' \
	{-r+,--rcvbuf=}'[size of each receive ring]:size' \
	{-t+,--sndbuf=}'[size of each send buffer]:size' \
	'--dir=[a directory shared with other containers]:directory:_directories' \
	'*'{-x+,--exclude=}'[keep these ports on TCP]:ports' \
	'--smcr[use SMC-R to other hosts]' \
	'--require[fail if the command could only run on plain TCP]' \
	{-h,--help}'[show the flags]' \
	{-v,--version}'[show the version]' \
	'(-)1:command:_command_names -e' \
	'*::arguments:_normal'
