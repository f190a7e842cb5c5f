// Package ctl tests the built smcctl against running processes. Without a build
// tag the tests need no privilege, and name every process that smcctl may
// contact. With the tag netns they run in namespaces of their own.
package ctl
