// Package cpuid asks the processor about itself.
package cpuid

// Leaf executes CPUID with a subleaf of 0. The caller must know that the
// processor has that leaf: Intel's answer an unknown one with another's values.
func Leaf(leaf uint32) (eax, ebx, ecx, edx uint32)
