package ibverbs

import "time"

// retryPlan turns a path's timeout into a card's two settings. The card waits
// 4.096 us * 2^code for an acknowledgement, and then resends so many times.
func retryPlan(timeout time.Duration) (code, retries uint8) {
	if timeout == 0 {
		return 17, 7 // half a second apart; rxe takes 7 as no limit
	}
	const unit, mostTries, minCode, maxCode = 4096 * time.Nanosecond, 7, 8, 31
	code = minCode
	for code < maxCode && mostTries*unit<<code < timeout {
		code++
	}
	tries := min((timeout-1)/(unit<<code)+1, mostTries)
	return code, uint8(tries - 1)
}
