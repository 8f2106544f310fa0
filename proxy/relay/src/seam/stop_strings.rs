//! Stop strings that span a seam.

/// Stop strings that the client's text ends in the middle of. The new backend can't see those.
#[derive(Default)]
pub struct StopStrings {
    /// Each one, and the length of the start that the client has.
    begun: Vec<(String, usize)>,
    withheld: String,
    /// The one that the new text completed.
    pub met: Option<String>,
}

impl StopStrings {
    /// Real stop strings are a few characters. The cap keeps the search for a begun one short.
    const LONGEST_START: usize = 256;

    pub fn begun_in(delivered: &str, stops: &[String]) -> Self {
        let begun = stops.iter().flat_map(|stop| {
            let splits = stop.char_indices().skip(1).take(Self::LONGEST_START);
            splits
                .filter(|&(at, _)| delivered.ends_with(&stop[..at]))
                .map(|(at, _)| (stop.clone(), at))
        });
        Self { begun: begun.take(Self::LONGEST_START).collect(), ..Self::default() }
    }

    /// Withholds `text` for as long as it might be completing one.
    pub fn screen(&mut self, text: &mut String, is_last: bool) {
        if self.begun.is_empty() {
            return;
        }
        self.withheld.push_str(&std::mem::take(text));
        let met = self.begun.iter().find(|(stop, at)| self.withheld.starts_with(&stop[*at..]));
        self.met = met.map(|(stop, _)| stop.clone());
        self.begun.retain(|(stop, at)| !is_last && stop[*at..].starts_with(&self.withheld));
        if self.begun.is_empty() {
            *text = std::mem::take(&mut self.withheld);
        }
    }
}
