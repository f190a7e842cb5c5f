package clc

import "fmt"

// A Diagnosis is the reason in a Decline. The codes are the sender's to define.
// These are Linux's.
type Diagnosis uint32

// The diagnosis codes.
const (
	DiagMem            Diagnosis = 0x01010000
	DiagTimeoutCL      Diagnosis = 0x02010000
	DiagTimeoutAL      Diagnosis = 0x02020000
	DiagCnfErr         Diagnosis = 0x03000000
	DiagPeerNoSMC      Diagnosis = 0x03010000
	DiagIPsec          Diagnosis = 0x03020000
	DiagNoSMCDev       Diagnosis = 0x03030000
	DiagNoSMCDDev      Diagnosis = 0x03030001
	DiagNoSMCRDev      Diagnosis = 0x03030002
	DiagNoISM2Supp     Diagnosis = 0x03030003
	DiagNoV2Ext        Diagnosis = 0x03030004
	DiagNoV2DExt       Diagnosis = 0x03030005
	DiagNoSEID         Diagnosis = 0x03030006
	DiagNoSMCD2Dev     Diagnosis = 0x03030007
	DiagNoUEID         Diagnosis = 0x03030008
	DiagReleaseErr     Diagnosis = 0x03030009
	DiagMaxConnErr     Diagnosis = 0x0303000a
	DiagMaxLinkErr     Diagnosis = 0x0303000b
	DiagModeUnsupp     Diagnosis = 0x03040000
	DiagRMBEEyeCatcher Diagnosis = 0x03050000
	DiagOptUnsupp      Diagnosis = 0x03060000
	DiagDiffPrefix     Diagnosis = 0x03070000
	DiagGetVLANErr     Diagnosis = 0x03080000
	DiagISMVLANErr     Diagnosis = 0x03090000
	DiagNoActLink      Diagnosis = 0x030a0000
	DiagNoSrvLink      Diagnosis = 0x030b0000
	DiagVersMismatch   Diagnosis = 0x030c0000
	DiagMaxDMB         Diagnosis = 0x030d0000
	DiagNoRoute        Diagnosis = 0x030e0000
	DiagNoIndirect     Diagnosis = 0x030f0000
	DiagSyncErr        Diagnosis = 0x04000000
	DiagPeerDecl       Diagnosis = 0x05000000
	DiagIntErr         Diagnosis = 0x09990000
	DiagErrRToken      Diagnosis = 0x09990001
	DiagErrRdyLink     Diagnosis = 0x09990002
	DiagErrRegBuf      Diagnosis = 0x09990003
)

var diagnoses = map[Diagnosis]struct{ name, advice string }{
	DiagMem:            {"MEM", "no memory for a buffer: raise SMC_MEMORY_LIMIT or the descriptor limit, or lower SMC_RCVBUF"},
	DiagTimeoutCL:      {"TIMEOUT_CL", "the RDMA link did not come up in time: let UDP ports 4791 and 14793-14855 through, and give both interfaces the same MTU"},
	DiagTimeoutAL:      {"TIMEOUT_AL", "the second RDMA link did not come up in time: check the path between the other two ports"},
	DiagCnfErr:         {"CNFERR", "the configuration is incomplete: check that the interface has an IP address and prefix"},
	DiagPeerNoSMC:      {"PEERNOSMC", "the peer does not offer SMC: run it on SMC too, and set SMC_TCP_OPTION=1 here if it is a kernel"},
	DiagIPsec:          {"IPSEC", "the connection uses IPsec, which SMC would bypass: exempt it from the policy or keep TCP"},
	DiagNoSMCDev:       {"NOSMCDEV", "no device and EID in common: give both ends the same SMC_UEID and a mode in SMC_MODES, and between hosts a PNET-ID"},
	DiagNoSMCDDev:      {"NOSMCDDEV", "no usable ISM device: SMC-D needs both ends on one host, with smcd in SMC_MODES and an EID in common"},
	DiagNoSMCRDev:      {"NOSMCRDEV", "no usable RoCE device: give the interface a PNET-ID (smcctl pnet add NET1 -I eth0) and bring it up"},
	DiagNoISM2Supp:     {"NOISM2SUPP", "the ISM device lacks SMC-D v2: use newer firmware, or SMC-R"},
	DiagNoV2Ext:        {"NOV2EXT", "the Proposal lacks its v2 extension: update the client"},
	DiagNoV2DExt:       {"NOV2DEXT", "the Proposal lacks its SMC-Dv2 extension: update the client"},
	DiagNoSEID:         {"NOSEID", "the client sent no system EID: enable it there, or give both ends a user EID"},
	DiagNoSMCD2Dev:     {"NOSMCD2DEV", "the peer's ISM device cannot be reached: run both ends in one network namespace or give them the same SMC_DIR, and check their descriptor limits"},
	DiagNoUEID:         {"NOUEID", "no EID in common: give both ends the same SMC_UEID (on Linux: smcd ueid add)"},
	DiagReleaseErr:     {"RELEASEERR", "the Confirm names another release than the Accept: update the client"},
	DiagMaxConnErr:     {"MAXCONNERR", "the ends disagree on the connections in a link group: set the peer's limit to between 16 and 255"},
	DiagMaxLinkErr:     {"MAXLINKERR", "the ends disagree on the links in a link group: set the peer's limit to 1 or 2"},
	DiagModeUnsupp:     {"MODEUNSUPP", "the peer chose a type or version that was not offered: update it"},
	DiagRMBEEyeCatcher: {"RMBE_EC", "the peer wants eye-catchers in its buffers, which are not supported: turn them off there"},
	DiagOptUnsupp:      {"OPTUNSUPP", "the socket uses TCP Fast Open: turn that off"},
	DiagDiffPrefix:     {"DIFFPREFIX", "the ends are in different subnets, which SMC v1 cannot cross: give both a user EID, for v2"},
	DiagGetVLANErr:     {"GETVLANERR", "the interface's VLAN could not be found: check the route to the peer"},
	DiagISMVLANErr:     {"ISMVLANERR", "the ISM device refused the VLAN: check the device's VLAN settings"},
	DiagNoActLink:      {"NOACTLINK", "the link group has no working link: check the ports, and connect again"},
	DiagNoSrvLink:      {"NOSRVLINK", "the server named a link that the client lacks, as can happen during a failover: connect again"},
	DiagVersMismatch:   {"VERSMISMAT", "the ends have no SMC version in common: update the older one"},
	DiagMaxDMB:         {"MAX_DMB", "the limit on SMC-D buffers is reached: use fewer connections to this peer"},
	DiagNoRoute:        {"NOROUTE", "no route to the peer's RoCE address: add one"},
	DiagNoIndirect:     {"NOINDIRECT", "one end sees a gateway between the RoCE ports and the other does not: make the routes agree"},
	DiagSyncErr:        {"SYNCERR", "the ends disagreed about their link group, which has been dropped: connect again"},
	DiagPeerDecl:       {"PEERDECL", "the peer declined: look for the reason there"},
	DiagIntErr:         {"INTERR", "an internal error: look at the log of the end that declined"},
	DiagErrRToken:      {"ERR_RTOK", "the link group has no room for the peer's buffer: use fewer connections to this peer"},
	DiagErrRdyLink:     {"ERR_RDYLNK", "the RDMA queue pair could not be set up: check the port's state and address"},
	DiagErrRegBuf:      {"ERR_REGBUF", "a buffer could not be registered: raise the locked-memory limit (ulimit -l), and check the link"},
}

// String returns the code in hexadecimal, and Linux's name for it.
func (d Diagnosis) String() string {
	if known, ok := diagnoses[d]; ok {
		return fmt.Sprintf("0x%08x %s", uint32(d), known.name)
	}
	return fmt.Sprintf("0x%08x", uint32(d))
}

// Explain says what the code means and what to do about it.
func (d Diagnosis) Explain() string {
	if known, ok := diagnoses[d]; ok {
		return known.advice
	}
	return fmt.Sprintf("code %v, which is not one of Linux's: look it up in the peer's manual", d)
}
