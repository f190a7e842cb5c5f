package mad

// Held returns the transfers and the bytes that the port holds for its peers.
func (p *Port) Held() (transfers, bytes int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.inbound), p.buffered
}
