package initrd

import (
	"bytes"
	"debug/elf"
	"errors"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"

	"github.com/mikelolasagasti/xz"
)

// Module is a decompressed kernel module.
type Module struct {
	Name string
	Data []byte
}

// Modules returns the wanted modules and those that they depend on, in an order
// in which they load. It finds them among files, the paths in a kernel package,
// and leaves out any that the package's modules.builtin lists.
func Modules(wanted, files []string, read func(string) ([]byte, error)) ([]Module, error) {
	r := resolver{read: read, files: map[string]string{}, done: map[string]bool{}}
	for _, file := range files {
		if strings.HasSuffix(file, ".ko") || strings.HasSuffix(file, ".ko.xz") {
			r.files[moduleName(file)] = file
		} else if path.Base(file) == "modules.builtin" {
			list, err := read(file)
			if err != nil {
				return nil, err
			}
			for builtin := range strings.FieldsSeq(string(list)) {
				r.done[moduleName(builtin)] = true
			}
		}
	}
	for _, name := range wanted {
		if err := r.add(moduleName(name), nil); err != nil {
			return nil, err
		}
	}
	return r.order, nil
}

// moduleName follows the kernel, to which a dash and an underscore are the same.
func moduleName(file string) string {
	name, _, _ := strings.Cut(path.Base(file), ".")
	return strings.ReplaceAll(name, "-", "_")
}

type resolver struct {
	read  func(string) ([]byte, error)
	files map[string]string
	done  map[string]bool
	order []Module
}

func (r *resolver) add(name string, neededBy []string) error {
	if r.done[name] {
		return nil
	}
	if slices.Contains(neededBy, name) {
		return fmt.Errorf("kernel module %s depends on itself", name)
	}
	file, ok := r.files[name]
	if !ok {
		return fmt.Errorf("the kernel has no module %s", name)
	}
	data, depends, err := r.load(file)
	if err != nil {
		return fmt.Errorf("kernel module %s: %w", name, err)
	}
	for _, d := range depends {
		if err := r.add(moduleName(d), append(neededBy, name)); err != nil {
			return err
		}
	}
	r.done[name], r.order = true, append(r.order, Module{name, data})
	return nil
}

func (r *resolver) load(file string) (data []byte, depends []string, err error) {
	if data, err = r.read(file); err != nil {
		return nil, nil, err
	}
	if strings.HasSuffix(file, ".xz") {
		z, err := xz.NewReader(bytes.NewReader(data), 0)
		if err != nil {
			return nil, nil, err
		}
		if data, err = io.ReadAll(z); err != nil {
			return nil, nil, err
		}
	}
	object, err := elf.NewFile(bytes.NewReader(data))
	if err != nil {
		return nil, nil, err
	}
	section := object.Section(".modinfo")
	if section == nil {
		return nil, nil, errors.New("no .modinfo section")
	}
	info, err := section.Data()
	if err != nil {
		return nil, nil, err
	}
	for field := range strings.SplitSeq(string(info), "\x00") {
		if list, ok := strings.CutPrefix(field, "depends="); ok && list != "" {
			depends = append(depends, strings.Split(list, ",")...)
		}
	}
	return lighten(data, object), depends, nil
}

// lighten hides a module's signature and its BTF type information from the
// kernel, which spends more time on those than on loading it. The signature adds
// nothing to a file that is measured, and BTF serves BPF, which a guest forbids.
func lighten(data []byte, object *elf.File) []byte {
	data = bytes.Clone(bytes.TrimSuffix(data, []byte("~Module signature appended~\n")))
	const tableOffsetAt, headerSize = 0x28, 64
	for i, section := range object.Sections {
		if section.Name == ".BTF" && object.Class == elf.ELFCLASS64 {
			header := object.ByteOrder.Uint64(data[tableOffsetAt:]) + uint64(i)*headerSize
			clear(data[header : header+4]) // the offset of its name
		}
	}
	return data
}
