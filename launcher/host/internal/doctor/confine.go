package doctor

import "fmt"

// The layers that confine a VMM.
const (
	unprivileged = "unprivileged"
	landlock     = "landlock"
	cgroup       = "cgroup"
)

func (s System) layer(name string) (lacks []Lack, note string) {
	switch l := s.Layers(); {
	case l.Off:
		return one("setting", "CLOISTER_CONFINE is off", "unset CLOISTER_CONFINE"), ""
	case name == unprivileged && l.Root:
		return one("permissions", "this root may not change user, so the VMM runs as root without capabilities",
			"run as another user, or with more than one user id and the capabilities SETUID, SETGID, CHOWN and KILL"), ""
	case name == unprivileged && s.Root:
		return nil, "the VMM runs as an unprivileged user, with no network"
	case name == unprivileged:
		return nil, "the VMM runs as this user, with no network and no way to gain privilege"
	case name == landlock && l.Landlock == 0:
		return one("kernel", "there is no Landlock, so the VMM can open any file that its user can", `use Linux 5.13 or later, with "landlock" in lsm=`), ""
	case name == landlock:
		return nil, fmt.Sprintf("the VMM opens only its own files and the system's programs (ABI %d)", l.Landlock)
	case l.Cgroup == "":
		manager := " --user"
		if s.Root {
			manager = ""
		}
		return one("setting", "no cgroup v2 is delegated, so the VMM's own memory and threads have no limit",
			`with systemd 254 or later, run under "systemd-run`+manager+` --pty --same-dir -p Delegate=yes -p DelegateSubgroup=main"; or set CLOISTER_CGROUP to an empty cgroup`), ""
	default:
		return nil, "each VMM's memory and threads are limited, below " + l.Cgroup
	}
}
