// Package kernel tests programs under "smcrun --smcr" against the lab's Linux
// kernel. It needs the build tag interop.
package kernel
