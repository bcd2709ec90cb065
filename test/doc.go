// Package test holds the end-to-end suite and the benchmarks. They drive the
// built programs and real VMs.
package test
