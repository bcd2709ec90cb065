//go:build !amd64

// Package cpuid asks the processor about itself.
package cpuid

// Leaf returns zeros: this processor has no CPUID.
func Leaf(uint32) (eax, ebx, ecx, edx uint32) { return 0, 0, 0, 0 }
