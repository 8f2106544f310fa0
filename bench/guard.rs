//! The guard's time and memory, beside vLLM's repetition rule on the same text.
//!
//! `PLUMBLINE_TEST_DATA=… cargo bench -p plumbline-guard`

use std::alloc::System;
use std::error::Error;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::hint::black_box;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use cpu_time::ThreadTime;
use plumbline_guard::{Channel, Guard, Level, Prompt};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const RUNS: usize = 5;

/// An answer in chunks of 4 code points, which also stand in for the peer's tokens.
struct Stream {
    prompt: String,
    chunks: Vec<String>,
    tokens: Vec<u32>,
}

impl Stream {
    fn new(prompt: &str, text: &str) -> Self {
        let chars: Vec<_> = text.chars().collect();
        let chunks: Vec<String> = chars.chunks(4).map(String::from_iter).collect();
        let token = |chunk: &String| {
            let mut hasher = DefaultHasher::new();
            chunk.hash(&mut hasher);
            hasher.finish() as u32
        };
        Self { prompt: prompt.into(), tokens: chunks.iter().map(token).collect(), chunks }
    }

    /// Reads as the proxy does, up to certainty.
    fn guard(&self) -> Guard {
        let mut guard = Guard::new(Channel::Content, Prompt::new(self.prompt.clone()));
        for chunk in &self.chunks {
            guard.push(chunk);
            black_box(guard.hold_from());
            if guard.alarm().is_some_and(|alarm| alarm.level == Level::Proven) {
                break;
            }
        }
        guard
    }

    /// vLLM's rule: after each token, whether the answer ends in `copies` of a pattern of one of
    /// the `sizes`. Returns how many code points it read.
    fn peer(&self, sizes: RangeInclusive<usize>, copies: usize) -> usize {
        let ends_in_loop = |&end: &usize| {
            let tokens = &self.tokens[..end];
            sizes.clone().take_while(|size| size * copies <= end).any(|size| {
                (1..=size * (copies - 1))
                    .all(|back| tokens[end - back] == tokens[end - back - size])
            })
        };
        4 * (1..=self.tokens.len()).find(ends_in_loop).unwrap_or(self.tokens.len())
    }
}

/// CPU time per code point read, in the best of several runs.
fn nanoseconds(streams: &[Stream], read: impl Fn(&Stream) -> usize) -> f64 {
    let run = |_| {
        let start = ThreadTime::now();
        let count: usize = streams.iter().map(|stream| black_box(read(stream))).sum();
        start.elapsed().as_nanos() as f64 / count as f64
    };
    (0..RUNS).map(run).fold(f64::INFINITY, f64::min)
}

/// What a guard and its prompt hold at the end of a stream, without the prompt's own text.
fn kibibytes(stream: &Stream) -> f64 {
    let region = Region::new(ALLOCATOR);
    let guard = stream.guard();
    let change = region.change();
    let heap = change.bytes_allocated - change.bytes_deallocated - stream.prompt.len();
    (heap + size_of_val(&guard)) as f64 / 1024.0
}

fn report(name: &str, streams: &[Stream]) {
    let guard = nanoseconds(streams, |stream| stream.guard().position());
    let short = nanoseconds(streams, |stream| stream.peer(1..=32, 8));
    let long = nanoseconds(streams, |stream| stream.peer(16..=1024, 4));
    let memory = streams.iter().map(kibibytes).fold(0.0, f64::max);
    println!(
        "| {name} | {guard:.0} | {short:.0} ({:.2}) | {long:.0} ({:.2}) | {memory:.1} |",
        guard / short,
        guard / long
    );
}

fn main() -> Result<(), Box<dyn Error>> {
    let folder = std::env::var_os("PLUMBLINE_TEST_DATA").ok_or("set PLUMBLINE_TEST_DATA")?;
    let rows =
        std::fs::read_to_string(PathBuf::from(folder).join("corpus/loops/public-answers.jsonl"))?;
    let rows: Vec<serde_json::Value> =
        rows.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
    let field = |name| rows.iter().filter_map(move |row| row[name].as_str());
    let corpus: Vec<_> = field("prompt")
        .zip(field("text"))
        .map(|(prompt, text)| Stream::new(prompt, text))
        .collect();

    println!(
        "| text | guard, ns | vLLM 1-32 × 8, ns (ratio) | vLLM 16-1024 × 4, ns (ratio) | guard, KiB |"
    );
    println!("|---|---|---|---|---|");
    report("public answers", &corpus);
    let mut rng = fastrand::Rng::with_seed(1);
    let mut random = |alphabet: Vec<char>| {
        let text: String = (0..1_000_000).map(|_| alphabet[rng.usize(..alphabet.len())]).collect();
        [Stream::new("", &text)]
    };
    report("1M random Han characters", &random(('一'..='龥').collect()));
    report("1M random characters of `0 1`", &random("0 1".chars().collect()));

    let text: String = field("text").flat_map(str::chars).take(1_000_000).collect();
    let prompt = &text[..text.floor_char_boundary(1024)];
    let opening = |text: &str| Stream::new(prompt, &String::from_iter(text.chars().take(64)));
    let short: Vec<_> = field("text").map(opening).collect();
    let microseconds = nanoseconds(&short, |stream| stream.guard().position().min(1)) / 1e3;
    let region = Region::new(ALLOCATOR);
    short.iter().for_each(|stream| drop(stream.guard()));
    let calls = (region.change().allocations + region.change().reallocations) / short.len();
    println!("\nA prompt of 1 KiB and 64 code points: {microseconds:.1} µs, {calls} allocations");

    let looping = [Stream::new(&text, &"round and round, ".repeat(8))];
    let milliseconds = nanoseconds(&looping, |stream| stream.guard().position().min(1)) / 1e6;
    println!("Reading a prompt of 1M characters, once an answer repeats: {milliseconds:.1} ms");
    Ok(())
}
