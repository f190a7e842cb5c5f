// Package apps tests smcrun with real programs and with the C suite beside it.
// The tests need root and the build tag apps: run "make test-apps".
package apps
