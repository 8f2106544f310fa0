//! Stop strings that span a seam.

/// Stop strings that the client's text ends in the middle of. The new backend can't see those.
#[derive(Default)]
pub struct StopStrings {
    /// What would complete each.
    endings: Vec<String>,
    withheld: String,
    pub met: bool,
}

impl StopStrings {
    /// Real stop strings are a few characters. The cap keeps the search for a begun one short.
    const LONGEST_START: usize = 256;

    pub fn begun_in(delivered: &str, stops: &[String]) -> Self {
        let endings = stops.iter().flat_map(|stop| {
            let splits = stop
                .char_indices()
                .skip(1)
                .take(Self::LONGEST_START)
                .map(|(at, _)| stop.split_at(at));
            splits
                .filter(|(start, _)| delivered.ends_with(start))
                .map(|(_, ending)| ending.to_owned())
        });
        Self { endings: endings.take(Self::LONGEST_START).collect(), ..Self::default() }
    }

    /// Withholds `text` for as long as it might be completing one.
    pub fn screen(&mut self, text: &mut String, is_last: bool) {
        if self.endings.is_empty() {
            return;
        }
        self.withheld.push_str(&std::mem::take(text));
        self.met = self.endings.iter().any(|ending| self.withheld.starts_with(ending));
        self.endings.retain(|ending| !is_last && ending.starts_with(&self.withheld));
        if self.endings.is_empty() {
            *text = std::mem::take(&mut self.withheld);
        }
    }
}
