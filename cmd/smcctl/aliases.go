package main

import (
	"strings"

	"github.com/spf13/cobra"

	"github.com/smcnet/smcnet/status"
)

// aliases are the tools of smc-tools that we stand in for, by the name under
// which we are run.
var aliases = map[string]func() *cobra.Command{
	"smcss": func() *cobra.Command { return standIn("smcss", ssCommand(true), "smcss -a", "smcss -R -W") },
	"smcd":  func() *cobra.Command { return modeTool("smcd", status.SMCD) },
	"smcr":  func() *cobra.Command { return modeTool("smcr", status.SMCR) },
	"smc_pnet": func() *cobra.Command {
		return standIn("smc_pnet [PNETID]", pnetCommand(true), "sudo smc_pnet -a -I eth0 NET1", "smc_pnet")
	},
	"smc_chk": func() *cobra.Command {
		return standIn("smc_chk", checkCommand(true), "smc_chk -S", "smc_chk -C 192.0.2.7")
	},
}

func standIn(use string, cmd *cobra.Command, examples ...string) *cobra.Command {
	cmd.Use, cmd.Version, cmd.Example = use, version(), "  "+strings.Join(examples, "\n  ")
	cmd.SetVersionTemplate("{{.Name}} utility, smcnet {{.Version}}\n")
	cmd.CompletionOptions.DisableDefaultCmd = true
	return cmd
}

func modeTool(name, mode string) *cobra.Command {
	s := &scope{legacy: true, mode: modeFlag(mode)}
	cmd := &cobra.Command{
		Short: "Show " + mode + " devices, link groups and statistics",
		Long: "Show the " + mode + ` side of the processes that use smcnet, in the form of smc-tools.
Verbs can be cut short. Apart from EIDs, the kernel's own SMC is not shown.`,
	}
	s.addListingFlags(cmd)
	cmd.PersistentFlags().CountVarP(&s.details, "details", "d", "show details, and if given twice more")
	cmd.PersistentFlags().BoolVarP(&s.absolute, "absolute", "a", false, "count from each process's start, whatever was reset")
	cmd.AddCommand(infoCommand(s), deviceCommand(s), linkGroupCommand(s), ueidCommand(s), legacyStatsCommand(s))
	if mode == status.SMCD {
		cmd.AddCommand(seidCommand(s))
	}
	return standIn(name, cmd, name+" -d linkgroup", name+" stats")
}
