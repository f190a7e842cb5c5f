// Spinning and sleeping, and the wait of a blocking call.
#include "shim.h"

#define SPIN (50 * US)
#define MAX_BACKOFF 64U

// After a spin in vain a thread skips some, and more each time.
static PER_THREAD unsigned backoff, skips;

// A peer on our processor gets it by a yield, which spares both ends the bell.
// But a busy stranger keeps it for a time slice, so after a long yield the
// thread does without for many times as long.
#define YIELDS 2
#define HOGGED MS
#define YIELD_PAUSE 50
static PER_THREAD int64_t no_yields_until;

static bool yield(struct spin *spin)
{
	const int64_t before = now();
	if (spin->turns++ == YIELDS || before < no_yields_until)
		return false;
	SYS(sched_yield, 0);
	const int64_t away = now() - before;
	if (away > HOGGED)
		no_yields_until = before + MIN(YIELD_PAUSE * away, SECOND);
	return true;
}

bool begin_spin(struct spin *spin, enum peers peers, int64_t deadline)
{
	if (peers == NO_PEER)
		return false;
	if (skips > 0) {
		skips--;
		return false;
	}
	*spin = (struct spin){.until = MIN(now() + SPIN, deadline), .yields = peers == PEER_HERE};
	return !spin->yields || yield(spin);
}

bool keep_spinning(struct spin *spin)
{
	if (spin->yields)
		return yield(spin);
#if defined(__x86_64__)
	__builtin_ia32_pause();
#elif defined(__aarch64__)
	__asm__ volatile("isb");
#endif
	return ++spin->turns % 8 || now() < spin->until;
}

void end_spin(bool hit)
{
	backoff = hit ? backoff / 2 : MIN(2 * backoff + 1, MAX_BACKOFF);
	skips = hit ? 0 : backoff / 2;
}

// A bell is always ready, so poll cannot watch it. Each thread that sleeps
// outside epoll_wait has an epoll set of bells, and polls that.
static struct watcher {
	_Atomic int fd; // hidden
	unsigned id;    // 0 if the place is free; guarded by table_lock
} watchers[4096];

static PER_THREAD struct watcher *watcher;
static pthread_key_t watcher_key;

static void drop_watcher(void *w)
{
	lock(&table_lock);
	close_hidden(&((struct watcher *)w)->fd);
	((struct watcher *)w)->id = 0;
	watcher = NULL;
	unlock(&table_lock);
}

__attribute__((constructor)) static void make_key(void) { pthread_key_create(&watcher_key, drop_watcher); }

static void make_watcher(void)
{
	static unsigned last_id;
	lock(&table_lock);
	struct watcher *w = watchers;
	while (w < watchers + LENGTH(watchers) && w->id)
		w++;
	if (w < watchers + LENGTH(watchers) && hide((int)SYS(epoll_create1, EPOLL_CLOEXEC), &w->fd)) {
		w->id = ++last_id;
		watcher = w;
		pthread_setspecific(watcher_key, w);
	}
	unlock(&table_lock);
}

// A child would steal its parent's edges.
void drop_bells_after_fork(void)
{
	for (struct watcher *w = watchers; w < watchers + LENGTH(watchers); w++)
		if (w->id)
			drop_watcher(w);
	pthread_setspecific(watcher_key, NULL);
}

// watch_bell returns the thread's set of bells, with c's in it, or -1. The
// caller then has to look every NO_BELL_CHECK.
int watch_bell(struct conn *c, enum direction direction)
{
	if (!watcher)
		make_watcher();
	if (!watcher)
		return -1;
	if (c->watcher[RX] != watcher->id && c->watcher[TX] != watcher->id) {
		struct epoll_event event = {.events = bell_events(c), .data.ptr = c};
		if (SYS(epoll_ctl, watcher->fd, EPOLL_CTL_ADD, c->bell, &event) < 0 && errno != EEXIST)
			return -1;
		c->watcher[direction] = watcher->id;
	}
	return watcher->fd;
}

// drain_bells clears the set's edges. If only is not NULL it removes the other
// bells that rang, which another thread is waiting for by now.
void drain_bells(const struct conn *only)
{
	struct epoll_event events[64];
	long n;
	do {
		n = SYS(epoll_pwait, watcher->fd, events, LENGTH(events), 0, NULL, 0);
		for (long i = 0; only && i < n; i++) {
			struct conn *c = events[i].data.ptr;
			if (c == only)
				continue;
			lock(&table_lock);
			SYS(epoll_ctl, watcher->fd, EPOLL_CTL_DEL, c->bell, NULL);
			for (int d = RX; d <= TX; d++)
				if (c->watcher[d] == watcher->id)
					c->watcher[d] = 0;
			unlock(&table_lock);
		}
	} while (n == LENGTH(events));
}

static int64_t socket_deadline(int fd, enum direction direction)
{
	struct timeval timeout = {0};
	socklen_t len = sizeof timeout;
	SYS(getsockopt, fd, SOL_SOCKET, direction == RX ? SO_RCVTIMEO : SO_SNDTIMEO, &timeout, &len);
	if (!timeout.tv_sec && !timeout.tv_usec)
		return FOREVER;
	return deadline_after(&(struct timespec){timeout.tv_sec, timeout.tv_usec * US});
}

// interrupted follows signal(7): SA_RESTART does not restart a call that has a
// timeout or has moved bytes.
static bool interrupted(const struct blocking *b, bool partial)
{
	return signal_counts.interrupting != b->signals.interrupting ||
	       (signal_counts.all != b->signals.all && (partial || b->deadline != FOREVER));
}

static bool spin_on(const struct conn *c, int wanted, const struct blocking *b)
{
	struct spin spin;
	if (!(wanted & POLLIN ? !c->shared->rx_done : tx_on_ring(c)) || !begin_spin(&spin, peer_of(c), FOREVER))
		return false;
	bool hit;
	while (!(hit = ring_events(c, wanted)) && signal_counts.all == b->signals.all && keep_spinning(&spin))
		;
	end_spin(hit);
	return hit;
}

// block waits until a call that found nothing to do should try again. It fails
// with the error for that call if it should not.
int block(struct blocking *b, struct conn *c, int fd, enum direction direction, int flags, bool partial)
{
	const int wanted = b->naps ? 0 : direction == RX ? POLLIN : POLLOUT;
	// TCP's larger buffer would have had room, and the reader only lacks the processor.
	if (!b->known && !partial && wanted == POLLOUT && peer_of(c) == PEER_HERE && spin_on(c, wanted, b))
		return 0;
	if (!b->known && (flags & MSG_DONTWAIT || SYS(fcntl, fd, F_GETFL) & O_NONBLOCK)) {
		// An edge-triggered waiter is owed an event when there is room again.
		if (direction == TX && tx_on_ring(c)) {
			note_full(c);
			if (!tx_on_ring(c) || !tx_full(c))
				return 0;
			if (c->entries)
				ring_self(c); // so that epoll_wait looks for a stall
		}
		return fail(EAGAIN);
	}
	b->known = true;
	if (wanted && spin_on(c, wanted, b))
		return 0;

	if (!b->deadline)
		b->deadline = socket_deadline(fd, direction);
	int bells = watch_bell(c, direction);
	int64_t limit = arm_for(c, wanted) ? STALL_CHECK : FOREVER;
	struct pollfd fds[] = {{fd, (short)socket_interest(c, wanted), 0}, {bells, POLLIN, 0}};
	if (ring_events(c, wanted) || c->shared->given_back)
		return 0;
	if (bells < 0 || b->naps)
		limit = NO_BELL_CHECK;
	if (b->deadline != FOREVER && (limit = MIN(limit, b->deadline - now())) <= 0)
		return fail(EAGAIN);
	if (interrupted(b, partial))
		return fail(EINTR);
	struct timespec timeout = to_timespec(limit);
	REAL(ppoll)(fds, LENGTH(fds), limit == FOREVER ? NULL : &timeout, NULL);
	if (fds[1].revents)
		drain_bells(c);
	if (fds[0].revents & POLLNVAL || table[fd] != &c->object)
		return c->state == PLAIN ? 0 : fail(EBADF); // closed by another thread
	if (fds[0].revents & ENDED)
		note_fin(c, fd);
	return !fds[0].revents && !fds[1].revents && interrupted(b, partial) ? fail(EINTR) : 0;
}
