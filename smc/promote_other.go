//go:build !linux

package smc

import "github.com/smcnet/smcnet/ism"

type promoter struct{}

func (*Stack) openISM() (ism.Device, error) { return ism.Open("") }
func (*endpoint) allowPromotion()           {}
