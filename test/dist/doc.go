// Package dist tests the ways in which smcnet is installed, outside the
// checkout. Its tests have the build tag dist.
package dist
