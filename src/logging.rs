//! The log: one line on stderr for each event, as text or as JSON.
//!
//! A server's log is not allowed to hurt the server. Its lines go through a [`throttle`], so that
//! clients can't fill a disk, and a [`writer`] thread, so that a stalled reader can't stall a request.

mod line;
mod throttle;
mod writer;

use std::io::{self, IsTerminal, Write};
use std::os::unix::process::CommandExt;
use std::sync::Arc;
use std::{env, panic, process};

use tracing::{Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{EnvFilter, Layer};

use line::{Line, Style};
use writer::LogWriter;

const FILTER_VARIABLE: &str = "PLUMBLINE_LOG";
const FORMAT_VARIABLE: &str = "PLUMBLINE_LOG_FORMAT";

#[derive(clap::Args)]
pub struct Args {
    /// How log lines are written to stderr
    #[arg(long, global = true, env = FORMAT_VARIABLE, value_name = "FORMAT", default_value = "text")]
    #[arg(display_order = 1000)]
    log_format: Format,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

/// The process's log. Dropping it writes out what is still queued.
pub struct Log(Output);

#[derive(Clone)]
struct Output {
    style: Style,
    /// Only a server has one. Any other command waits for its reader, and loses nothing.
    writer: Option<Arc<LogWriter>>,
}

impl Log {
    /// `filter` applies unless the environment has another.
    pub fn start(args: &Args, filter: &str, is_server: bool) -> Self {
        args.log_format.pass_to_children();
        let wants_colour = env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        let style = match args.log_format {
            Format::Json => Style::Json,
            Format::Text if wants_colour && io::stderr().is_terminal() => Style::Coloured,
            Format::Text => Style::Plain,
        };
        let output =
            Output { style, writer: is_server.then(|| LogWriter::start(style).ok()).flatten() };

        let given = env::var(FILTER_VARIABLE).ok().filter(|given| !given.trim().is_empty());
        let (filter, mistake) = match EnvFilter::try_new(given.as_deref().unwrap_or(filter)) {
            Ok(filter) => (filter, None),
            Err(mistake) => (EnvFilter::new(filter), Some(mistake)),
        };
        tracing_subscriber::registry().with(filter).with(output.clone()).init();
        if let Some(mistake) = mistake {
            output.write(Line::new(Level::WARN, format!("ignoring {FILTER_VARIABLE}: {mistake}")));
        }
        if is_server {
            log_panics();
        }
        Self(output)
    }

    /// Says why the command could not run.
    pub fn fail(&self, error: &anyhow::Error) {
        match self.0.style {
            Style::Json => self.0.write(Line::new(Level::ERROR, format!("{error:#}"))),
            Style::Plain | Style::Coloured => self.0.write_text(format!("error: {error:#}\n")),
        }
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        if let Some(writer) = &self.0.writer {
            writer.finish();
        }
    }
}

impl Format {
    /// Children, such as the supervised reference, share our stderr and read the format from the
    /// environment. Safe Rust can change that only by starting this process over.
    fn pass_to_children(self) {
        let name = if self == Self::Json { "json" } else { "text" };
        let inherited = env::var(FORMAT_VARIABLE).unwrap_or_else(|_| "text".into());
        let mut arguments = env::args_os();
        if inherited != name
            && let (Ok(program), Some(called)) = (env::current_exe(), arguments.next())
        {
            let mut again = process::Command::new(program);
            // It returns only if it failed, and then only the children's format is off.
            let _ = again.arg0(called).args(arguments).env(FORMAT_VARIABLE, name).exec();
        }
    }
}

impl Output {
    fn write(&self, line: Line) {
        self.write_text(line.render(self.style));
    }

    fn write_text(&self, text: String) {
        match &self.writer {
            Some(writer) => writer.push(text),
            None => drop(io::stderr().write_all(text.as_bytes())),
        }
    }
}

impl<S: Subscriber> Layer<S> for Output {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let site = event.metadata();
        // Below this level libraries print the headers, URLs and text that they handle.
        if *site.level() > Level::INFO && !site.target().starts_with("plumbline") {
            return;
        }
        if self.writer.as_ref().is_none_or(|writer| writer.throttle.admits(event)) {
            self.write(Line::of(event));
        }
    }
}

/// The standard hook would wait for stderr, and print a message that may quote a user's text.
fn log_panics() {
    panic::set_hook(Box::new(|panic| {
        let at = panic.location().map(ToString::to_string);
        let literal = panic.payload().downcast_ref::<&'static str>();
        tracing::error!(at, why = literal.copied(), "a task panicked");
    }));
}
