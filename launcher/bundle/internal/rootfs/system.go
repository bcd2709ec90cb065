package rootfs

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"path"
	"strings"
)

// The account that workloads run under.
const (
	UID  = 1000
	Home = "/home/sandbox"
)

// Assemble merges the trees of packages, and supplies what their maintainer
// scripts would have made.
func Assemble(packages []Tree) (Tree, error) {
	t := Tree{}
	for _, dir := range []string{"bin", "sbin", "lib", "lib64"} {
		t.put("usr/"+dir, node{kind: tar.TypeDir, mode: 0o755})
		t.link(dir, "usr/"+dir)
	}
	for _, p := range packages {
		if err := t.merge(p); err != nil {
			return nil, err
		}
	}
	t.addSystemFiles()
	t.addCommands()
	return t, t.addCertificates()
}

func (t Tree) merge(p Tree) error {
	for _, name := range p.Paths() {
		if unwanted(name) {
			continue
		}
		n := p[name]
		name = path.Join("/", t.resolve(path.Dir(name)), path.Base(name))[1:]
		switch old := t[name]; {
		case old.kind == 0:
			t.put(name, n)
		case n.kind == tar.TypeDir && t[t.resolve(name)].kind == tar.TypeDir:
		case n.kind == tar.TypeSymlink && old.target == n.target:
		default:
			return fmt.Errorf("two packages supply /%s", name)
		}
	}
	return nil
}

// unwanted picks out documentation and translations. Licences stay, and so do
// the links by which one package shares another's.
func unwanted(name string) bool {
	if rest, ok := strings.CutPrefix(name, "usr/share/doc/"); ok {
		_, file, inside := strings.Cut(rest, "/")
		return inside && file != "copyright"
	}
	for _, dir := range []string{"man", "info", "locale", "lintian", "doc-base", "bug", "menu"} {
		if strings.HasPrefix(name+"/", "usr/share/"+dir+"/") {
			return true
		}
	}
	// This marker keeps pip from harming a system that apt manages. Here there
	// is no apt, and every change ends with the VM.
	if path.Base(name) == "EXTERNALLY-MANAGED" {
		return true
	}
	return name == "etc/rmt" // a link that only a maintainer script completes
}

func (t Tree) addSystemFiles() {
	for name, text := range map[string]string{
		"etc/passwd": "root:x:0:0:root:/root:/bin/bash\n" +
			fmt.Sprintf("sandbox:x:%d:%[1]d:sandbox:%s:/bin/bash\n", UID, Home) +
			"nobody:x:65534:65534:nobody:/nonexistent:/bin/false\n",
		"etc/group":         fmt.Sprintf("root:x:0:\ntty:x:5:\nsandbox:x:%d:\nnogroup:x:65534:\n", UID),
		"etc/hosts":         "127.0.0.1\tlocalhost\n::1\tlocalhost\n",
		"etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\nprotocols: files\nservices: files\n",
		// Otherwise pip spends time asking the network about itself.
		"etc/pip.conf": "[global]\ndisable-pip-version-check = true\n",
	} {
		t.write(name, []byte(text))
	}
	for _, dir := range []string{"dev", "proc", "sys", "run", "mnt", "opt", "usr/local/bin", "usr/local/lib"} {
		t.put(dir, node{kind: tar.TypeDir, mode: 0o755})
	}
	t.put("tmp", node{kind: tar.TypeDir, mode: 0o1777})
	t.put("var/tmp", node{kind: tar.TypeDir, mode: 0o1777})
	t.put("root", node{kind: tar.TypeDir, mode: 0o700})
	t.put(Home[1:], node{kind: tar.TypeDir, mode: 0o755, uid: UID, gid: UID})
	t.link("etc/localtime", "/usr/share/zoneinfo/Etc/UTC")
	t.link("etc/mtab", "../proc/self/mounts")
}

// applets are the commands that BusyBox stands in for.
const applets = `ar bc bunzip2 bzcat bzip2 cal clear cpio dos2unix free getopt hexdump hostname ip kill killall
	less more nc netstat nslookup patch pidof ps reset rev strings time top unix2dos unxz unzip uptime vi watch
	wget which xxd xz xzcat`

func (t Tree) addCommands() {
	links := map[string]string{"python": "python3", "awk": "mawk", "sh": "dash"}
	for applet := range strings.FieldsSeq(applets) {
		links[applet] = "busybox"
	}
	for name, target := range links {
		if t.isFile("usr/bin/" + target) {
			t.link("usr/bin/"+name, target)
		}
	}
}

func (t Tree) addCertificates() error {
	var all []byte
	for _, name := range t.Paths() {
		if strings.HasPrefix(name, "usr/share/ca-certificates/") && strings.HasSuffix(name, ".crt") {
			pem, err := t.Read(name)
			if err != nil {
				return err
			}
			all = append(append(all, bytes.TrimSpace(pem)...), '\n')
		}
	}
	if all == nil {
		return errors.New("the packages have no CA certificates")
	}
	t.write("etc/ssl/certs/ca-certificates.crt", all)
	return nil
}
