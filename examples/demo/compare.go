package main

import (
	"fmt"
	"slices"
)

// A round is one result for each setup.
type round [len(setups)]result

func compare() error {
	fmt.Print("A server process and a client process, every response checked. This takes a few seconds.\n\n")
	rounds := make([]round, *runs)
	for n := range rounds {
		for i, s := range setups {
			var err error
			if rounds[n][i], err = runPair(s.mode, s.env); err != nil {
				return fmt.Errorf("%v: %w", s.mode, err)
			}
		}
	}
	fmt.Printf("%-28s", "Mode")
	for _, r := range rounds[0] {
		fmt.Printf("%17s", r.Mode)
	}
	for row, w := range workloads {
		fmt.Printf("\n%-28s", w.name)
		for i := range setups {
			rate := median(rounds, func(r round) float64 { return r[i].Rates[row] })
			ratio := median(rounds, func(r round) float64 { return r[i].Rates[row] / r[0].Rates[row] })
			fmt.Printf("%10s %5.2fx", w.format(rate), ratio)
		}
	}
	fmt.Println("\n\nSMC-R ran on the software RoCE device, over the loopback interface.")
	fmt.Println("To measure the transports without the cost of HTTP, run smcctl bench.")
	return nil
}

func median(rounds []round, figure func(round) float64) float64 {
	var figures []float64
	for _, r := range rounds {
		figures = append(figures, figure(r))
	}
	slices.Sort(figures)
	return (figures[(len(figures)-1)/2] + figures[len(figures)/2]) / 2
}
