// Package model checks two Promela models exhaustively, with spin.
//
// wake.pml follows a signal from a peer's store to the goroutine that waits for
// it. stream.pml takes that path for granted, and follows a connection's data
// and closing. Each inline is named after the Go function that it stands for,
// and has one statement for each atomic operation there. Change them together.
//
// The tests also break each model in several ways, and require that spin finds
// the fault. To see such a run step by step:
//
//	spin -run wake.pml && spin -t -p wake.pml
package model
