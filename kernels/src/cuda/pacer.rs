//! Keeps to a share of the GPU's time, in stretches of work so short that a neighbour hardly notices.
//!
//! Waiting for the GPU after every kernel would hand each turn on the card to the neighbour. So work is
//! estimated as it is queued, and the clock is read only when enough has added up.

use std::time::{Duration, Instant};

use super::driver::Stream;
use crate::Result;

/// A stretch ends before it is expected to pass this. With the error of that, it stays within 50 ms.
const STRETCH: Duration = Duration::from_millis(30);
/// How much work is queued between looks at the clock.
const PIECE: Duration = Duration::from_millis(8);
/// Estimates are for a card that multiplies and reads this fast, and for launches that take this long.
const FLOPS: f64 = 600e12;
const BYTES_PER_SECOND: f64 = 3e12;
const LAUNCH_SECONDS: f64 = 10e-6;

/// The GPU's queue, and the time.
pub trait Clock {
    fn drain(&self) -> Result<()>;

    fn now(&self) -> Instant {
        Instant::now()
    }

    fn sleep(&self, time: Duration) {
        std::thread::sleep(time);
    }
}

impl Clock for Stream {
    fn drain(&self) -> Result<()> {
        Stream::drain(self)
    }
}

/// What a kernel is about to do.
#[derive(Clone, Copy)]
pub struct Work {
    pub flops: usize,
    pub bytes: usize,
}

pub struct Pacer {
    share: f64,
    /// How much longer than estimated the last work took, on this card and beside its other users.
    slowness: f64,
    /// When the stretch began, and when the queue was last empty.
    started: Instant,
    drained: Instant,
    /// The estimated seconds of what was queued since.
    queued: f64,
    rested_at: Instant,
}

impl Pacer {
    pub fn new(share: f64, multiprocessors: usize, now: Instant) -> Self {
        // Until there is a measure: half of this card, against one of 132 multiprocessors.
        let slowness = 264.0 / multiprocessors as f64;
        Self { share, slowness, started: now, drained: now, queued: 0.0, rested_at: now }
    }

    /// When the rest that is owed will be over.
    pub fn rested_at(&self) -> Instant {
        self.rested_at
    }

    /// Waits until the rest is over, and begins a stretch.
    pub fn begin(&mut self, clock: &impl Clock) {
        clock.sleep(self.rested_at.saturating_duration_since(clock.now()));
        (self.started, self.drained, self.queued) = (clock.now(), clock.now(), 0.0);
    }

    /// Ends a stretch whose work is done.
    pub fn end(&mut self, clock: &impl Clock) {
        let now = clock.now();
        self.rested_at = now + (now - self.started).mul_f64(self.share.recip() - 1.0);
    }

    /// Into how many launches to cut some work.
    pub fn pieces(&self, work: Work) -> usize {
        let time = if self.share < 1.0 { seconds(work) * self.slowness } else { 0.0 };
        1 + (time / PIECE.as_secs_f64()) as usize
    }

    /// How many rows to give a kernel that can't be cut, where a fast card would get `most`.
    pub fn rows(&self, most: usize) -> usize {
        if self.share < 1.0 {
            (most as f64 / (self.slowness / 2.0).max(1.0)) as usize
        } else {
            most
        }
    }

    /// Rests first, if the stretch has no room for this work.
    pub fn admit(&mut self, clock: &impl Clock, work: Work) -> Result<()> {
        let work = seconds(work);
        let is_due = (self.queued + work) * self.slowness > PIECE.as_secs_f64();
        if self.share < 1.0 && self.queued > 0.0 && (is_due || clock.now() - self.started > STRETCH)
        {
            clock.drain()?;
            let now = clock.now();
            // A little work says little, since waiting for a turn on the card takes longer.
            let weight = (self.queued * self.slowness / PIECE.as_secs_f64()).min(1.0).powi(2);
            let measured = (now - self.drained).as_secs_f64() / self.queued;
            self.slowness += weight * (measured.clamp(0.5, 64.0) - self.slowness);
            (self.drained, self.queued) = (now, 0.0);
            let next = Duration::from_secs_f64(work * self.slowness).max(PIECE);
            if now - self.started + next > STRETCH {
                self.end(clock);
                self.begin(clock);
            }
        }
        self.queued += work;
        Ok(())
    }
}

fn seconds(Work { flops, bytes }: Work) -> f64 {
    (flops as f64 / FLOPS).max(bytes as f64 / BYTES_PER_SECOND) + LAUNCH_SECONDS
}

#[cfg(test)]
mod tests {
    use std::cell::{Cell, RefCell};

    use super::*;

    /// A card on a clock of its own.
    struct Card {
        now: Cell<Instant>,
        queued: Cell<Duration>,
        stretches: RefCell<Vec<Duration>>,
    }

    impl Clock for Card {
        fn drain(&self) -> Result<()> {
            self.now.set(self.now.get() + self.queued.get());
            *self.stretches.borrow_mut().last_mut().unwrap() += self.queued.take();
            Ok(())
        }

        fn now(&self) -> Instant {
            self.now.get()
        }

        fn sleep(&self, time: Duration) {
            self.now.set(self.now.get() + time);
            self.stretches.borrow_mut().push(Duration::ZERO);
        }
    }

    /// Runs kernels of up to 160 ms on the usual card, whose estimates are off by up to a third.
    fn run(share: f64, slowness: f64) -> (Vec<Duration>, Duration) {
        let (start, mut random) = (Instant::now(), fastrand::Rng::with_seed(4));
        let card =
            Card { now: start.into(), queued: Cell::default(), stretches: Vec::new().into() };
        let mut pacer = Pacer::new(share, (132.0 / slowness) as usize, start);
        pacer.begin(&card);
        for _ in 0..2000 {
            let flops = 10f64.powf(9.0 + 5.0 * random.f64()) as usize;
            let pieces = pacer.pieces(Work { flops, bytes: 0 });
            let (work, error) =
                (Work { flops: flops / pieces, bytes: 0 }, 0.67 + 0.67 * random.f64());
            for _ in 0..pieces {
                pacer.admit(&card, work).unwrap();
                let time = Duration::from_secs_f64(seconds(work) * slowness * error);
                card.queued.set(card.queued.get() + time);
            }
        }
        card.drain().unwrap();
        pacer.end(&card);
        (card.stretches.take(), pacer.rested_at() - start)
    }

    #[test]
    fn stretches_stay_short_and_add_up_to_the_share_on_any_card() {
        for slowness in [1.0, 2.0, 12.0] {
            let (stretches, all) = run(0.05, slowness);
            assert!(stretches.iter().all(|&stretch| stretch < Duration::from_millis(50)));
            let busy: Duration = stretches.iter().sum();
            assert!((busy.div_duration_f64(all) - 0.05).abs() < 1e-4);
            assert!(busy / stretches.len() as u32 > Duration::from_millis(15));
        }
    }

    #[test]
    fn a_card_of_its_own_never_rests() {
        let (stretches, all) = run(1.0, 1.0);
        assert_eq!(stretches, [all]);
    }
}
