//! The process's use of the machine, from Linux's `/proc`. Elsewhere these metrics are absent.

use std::fs;

use crate::Metrics;

/// Linux reports times in these, whatever its clock really ticks at.
const TICKS_PER_SECOND: f64 = 100.0;

pub fn measure(metrics: &Metrics) {
    if let Some(seconds) = cpu_seconds() {
        metrics.cpu_seconds.raise([], seconds);
    }
    let open_fds = fs::read_dir("/proc/self/fd").ok().map(|entries| entries.count() as f64);
    for (gauge, value) in [
        (&metrics.resident_bytes, number_after("status", "VmRSS:").map(|kib| kib * 1024.0)),
        (&metrics.open_fds, open_fds),
        (&metrics.max_fds, number_after("limits", "Max open files")),
    ] {
        value.into_iter().for_each(|value| gauge.set([], value));
    }
}

fn cpu_seconds() -> Option<f64> {
    let stat = fs::read_to_string("/proc/self/stat").ok()?;
    // The program's name, in brackets, may hold spaces. `utime` and `stime` are 12th and 13th after it.
    let ticks = stat.rsplit_once(')')?.1.split_whitespace().skip(11).take(2);
    Some(ticks.map(|ticks| ticks.parse::<f64>().ok()).sum::<Option<f64>>()? / TICKS_PER_SECOND)
}

fn number_after(file: &str, key: &str) -> Option<f64> {
    let text = fs::read_to_string(format!("/proc/self/{file}")).ok()?;
    let rest = text.lines().find_map(|line| line.strip_prefix(key))?;
    rest.split_whitespace().next()?.parse().ok()
}
