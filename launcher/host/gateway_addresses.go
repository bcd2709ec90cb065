package host

import (
	"net"
	"net/netip"
	"strings"
)

// specialBlocks are not the public Internet. The last two lines are clouds'
// metadata and credential services, which no wider rule names.
const specialBlocks = `
	0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12 192.0.0.0/24 192.0.2.0/24
	192.88.99.0/24 192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 224.0.0.0/3
	::/3 ::1/128 2001::/23 2001:db8::/32 2002::/16 3fff::/20 4000::/2 8000::/1 fc00::/7 fe80::/10
	169.254.169.254/32 169.254.170.2/32 169.254.170.23/32 100.100.100.200/32 168.63.129.16/32 192.0.0.192/32
	fd00:ec2::254/128 fd00:ec2::23/128 fd20:ce::254/128`

// specialBlock returns the length of the narrowest block that holds addr and is
// not public. This machine's own addresses count, since a connection from here
// passes no firewall.
func specialBlock(addr netip.Addr) (bits int, special bool) {
	if netip.MustParsePrefix("64:ff9b::/96").Contains(addr) { // NAT64 forwards to the address within
		_, special = specialBlock(netip.AddrFrom4([4]byte(addr.AsSlice()[12:])))
		return addr.BitLen(), special
	}
	if addr.Zone() != "" || isOwn(addr) {
		return addr.BitLen(), true
	}
	for text := range strings.FieldsSeq(specialBlocks) {
		if block := netip.MustParsePrefix(text); block.Contains(addr) {
			bits, special = max(bits, block.Bits()), true
		}
	}
	return bits, special
}

func isOwn(addr netip.Addr) bool {
	own, _ := net.InterfaceAddrs() // without the list, the blocks still apply
	for _, a := range own {
		if prefix, err := netip.ParsePrefix(a.String()); err == nil && prefix.Addr() == addr {
			return true
		}
	}
	return false
}
