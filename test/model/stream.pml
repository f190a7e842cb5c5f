/*
 * One SMC-D connection: linkgroup/stream*.go, linkgroup/ism_conn.go and
 * cdc/close.go. Each end has a goroutine that writes and half closes, one that
 * reads until it is told to stop or gives up, and one that closes.
 *
 * The assertions say that bytes arrive once and in order, that EOF follows all
 * of them, and that nobody touches a ring or a slot that has been released. A
 * call that never returns, or a ring that is never released, is an invalid end
 * state.
 *
 * End 0 writes more than a ring holds, and end 1 reads. With DUPLEX both write
 * before they read, and neither closes. With INTERRUPT=e, Close may come during
 * any call at end e. With KILL, end 0 may die at any step.
 *
 * To keep the states few, taking or releasing a lock is joined to its neighbour,
 * and so are the steps of Kick and Wake, which wake.pml takes apart.
 */
#if defined(DUPLEX) || defined(INTERRUPT) || defined(KILL)
#define SIZE 1
#else
#define SIZE 2
#endif
#define LENGTH (SIZE + 1)
#ifndef INTERRUPT
#define INTERRUPT 2
#endif

/* The consumer word is a cursor and these flags. Cursors here never wrap. */
#define CURSOR   7
#define BLOCKED  8
#define DONE     16
#define CLOSED   32
#define ABNORMAL 64
#define FINAL    (CLOSED | ABNORMAL)
#define CLOSING  (DONE | FINAL)

/* Stream.status */
#define closed     1
#define writeShut  2
#define peerExited 4
#define reset      8

/* Shared memory, by the end that owns it. Byte number n has the value n + 1. */
byte ring[2 * SIZE], producerWord[2], consumerWord[2];
bool bell[2];
bool irq[2]; /* wake.pml shows that it is delivered */

byte status[2], producer[2], consumer[2], fresh[2], spill[2], told[2];
byte sent[2], received[2]; /* cdc.Closer */
bool finished[2], lost[2], blocked[2], released[2];
bool txTurn[2], rxTurn[2], rxMu[2], ctlMu[2];

bool hasWritten[2], hasRead[2], sawEOF[2], dead;

#define peer (1 - e)
#define ALIVE provided (!dead || _pid > 3) /* init is 0, and end 0 has the next three */
#define lock(m) d_step { !m[e]; m[e] = true }
#define unlock(m) m[e] = false

/* Waiter 2e is that of Read, and 2e + 1 that of Write. */
#define WAITERS 4
#define RX (2 * e)
#define TX (2 * e + 1)
#define arm(w) bell[e] = true

inline Load(p, c) {
	d_step { assert(!released[e]); c = consumerWord[e] };
	d_step { assert(!released[e]); p = producerWord[e] }
}

inline ready(w) {
	d_step { assert(!released[e]); c2 = consumerWord[e] };
	d_step {
		assert(!released[e]);
		p2 = producerWord[e];
		over = (w == RX -> p2 != p || c2 & CLOSING : c2 != c || p2 != p && c2 & BLOCKED);
		p2 = 0; c2 = 0
	}
}

#include "waiter.pml"

/* A wait that polls ends without having asked for a signal. */
#define Wait(w) if :: skip :: park(w) fi

/* The two halves of MoveData. */
#define store(word, value) d_step { assert(!released[peer]); word[peer] = value }
#define signal() irq[peer] = irq[peer] || bell[peer]; bell[peer] = false

inline set(bits) {
	status[e] = status[e] | bits;
	d_step { /* A goroutine that has ended needs none. */
		if :: !hasRead[e] -> Kick(RX) :: else fi;
		if :: !hasWritten[e] -> Kick(TX) :: else fi
	}
}

#define notePeer() received[e] = received[e] | (released[e] -> 0 : consumerWord[e] & CLOSING)

#define tell(change) \
	if \
	:: d_step { !ctlMu[e] && sent[e] & FINAL } \
	:: d_step { !ctlMu[e] && !(sent[e] & FINAL); ctlMu[e] = true; change }; \
		store(consumerWord, told[e] | sent[e] | (blocked[e] -> BLOCKED : 0)); \
		d_step { signal(); unlock(ctlMu) } \
	fi

inline settle() {
	d_step {
		!ctlMu[e];
		notePeer();
		released[e] = finished[e] && (lost[e] || received[e] & FINAL)
	}
}

inline awaitFinal() {
	d_step { !ctlMu[e]; bell[e] = bell[e] || !released[e] };
	settle()
}

/* It takes one byte. The threshold is the laziest that the code's reasoning allows. */
inline consume() {
	d_step {
		assert(!released[e]);
		assert(ring[e * SIZE + consumer[e] % SIZE] == consumer[e] + 1);
		consumer[e]++; fresh[e]++
	};
	if
	:: fresh[e] >= SIZE || c & BLOCKED -> fresh[e] = 0; tell(told[e] = consumer[e])
	:: else
	fi
}

inline setBlocked(b) {
	if
	:: blocked[e] != b -> tell(blocked[e] = b)
	:: else
	fi
}

inline spillRing() {
	atomic { lock(rxMu); p2 = producerWord[e] };
	if
	:: p2 > consumer[e] ->
		do
		:: p2 > consumer[e] -> consume(); spill[e]++
		:: else -> break
		od;
		atomic { Kick(RX) }
	:: else
	fi;
	atomic { p2 = 0; unlock(rxMu) }
}

inline produce() {
	d_step {
		assert(!released[peer]);
		assert(!sawEOF[peer]);
		ring[peer * SIZE + producer[e] % SIZE] = producer[e] + 1;
		producer[e]++
	};
	store(producerWord, producer[e]);
	d_step { signal() }
}

proctype Writer(bit e) ALIVE {
	bool over;
	byte s, p, c, p2, c2;

	lock(txTurn);
	do
	:: producer[e] == LENGTH -> break
	:: else ->
		s = status[e];
		if
		:: s & closed -> break
		:: else -> Load(p, c)
		fi;
		if
		:: s || c & FINAL -> break
		:: else ->
			if
			:: producer[e] - (c & CURSOR) < SIZE -> produce()
			:: else ->
				setBlocked(true);
				if
				:: c & BLOCKED -> spillRing()
				:: else
				fi;
				Wait(TX)
			fi
		fi;
		d_step { p = 0; c = 0 }
	od;
	setBlocked(false);
	atomic { unlock(txTurn); s = 0; p = 0; c = 0 };

#ifndef DUPLEX
	/* CloseWrite, or not. */
	if
	:: skip
	:: d_step { over = status[e] & closed; status[e] = status[e] | writeShut };
		if
		:: over -> over = false
		:: else ->
			lock(txTurn);
			tell(notePeer(); sent[e] = sent[e] | DONE);
			unlock(txTurn)
		fi
	fi;
#endif
	atomic { hasWritten[e] = true; kicked[TX] = false }
}

proctype Reader(bit e) ALIVE {
	bool over;
	byte s, p, c, p2, c2;

#ifdef DUPLEX
	hasWritten[e];
#endif
	lock(rxTurn);
	do
#ifdef DUPLEX
	:: consumer[e] - spill[e] == LENGTH -> break
	:: atomic { consumer[e] - spill[e] < LENGTH; lock(rxMu); s = status[e] };
#else
	:: break
	:: atomic { lock(rxMu); s = status[e] };
#endif
		if
		:: s & closed -> unlock(rxMu); break
		:: !(s & closed) && spill[e] -> spill[e]--; unlock(rxMu)
		:: else ->
			Load(p, c);
			if
			:: p > consumer[e] -> consume(); unlock(rxMu)
			:: else ->
				unlock(rxMu);
				if
				:: c & (DONE | CLOSED) || s & peerExited && !(c & ABNORMAL) ->
					d_step { sawEOF[e] = true; assert(consumer[e] == producerWord[e]) };
					break
				:: !(c & (DONE | CLOSED)) && (c & ABNORMAL || s & reset) -> break
				:: else -> Wait(RX)
				fi
			fi
		fi;
		d_step { s = 0; p = 0; c = 0 }
	od;
	atomic { unlock(rxTurn); hasRead[e] = true; kicked[RX] = false; s = 0; p = 0; c = 0 }
}

proctype Closer(bit e) ALIVE {
	bool abnormal;

	hasWritten[e] && hasRead[e] || e == INTERRUPT;
	set(closed);
	atomic {
		lock(txTurn); lock(rxTurn); lock(rxMu);
		abnormal = producerWord[e] != consumer[e] || spill[e] || status[e] & reset
	};
	tell(notePeer(); told[e] = consumer[e]; finished[e] = true;
		sent[e] = sent[e] | (abnormal || received[e] & ABNORMAL -> ABNORMAL : CLOSED); abnormal = false);
	d_step { unlock(rxMu); unlock(rxTurn); unlock(txTurn) };
	settle();

	awaitFinal(); /* at the group's next sweep */
	released[e]
}

/* Stream.signal */
proctype Signals(bit e) ALIVE {
end:	do
	:: d_step { irq[e] && !(status[e] & closed); irq[e] = false; Wake(RX); Wake(TX) }
	:: d_step { irq[e] && status[e] & closed; irq[e] = false; Wake(RX); Wake(TX) }; awaitFinal()
	od
}

init {
	bit e;
	atomic {
#ifdef DUPLEX
		run Writer(0); run Reader(0); run Signals(0);
		run Writer(1); run Reader(1); run Signals(1);
#else
		run Writer(0); run Closer(0); run Signals(0);
		run Reader(1); run Closer(1); run Signals(1);
		hasRead[0] = true; hasWritten[1] = true;
#endif
		e = 1
	};
#ifdef KILL
	dead = true;
	/* Stream.fail */
	if
	:: set(peerExited)
	:: set(reset)
	fi;
	d_step { !ctlMu[e]; lost[e] = true };
	settle();
	timeout;
	assert(released[e])
#endif
}
