// Package users tests that two unprivileged users can be peers, and that a third
// can neither pose as one of them nor read their data. It needs root, to start
// their processes in a network namespace, and the build tag netns.
//
// Each attempt is also made by the rightful user, for whom it must succeed.
// That shows that it fails for want of permission, and for no other reason.
package users
