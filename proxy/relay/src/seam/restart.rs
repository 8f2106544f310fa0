//! Notices a backend that starts the answer over, in place of going on with it.

use super::Diverged;

/// So many bytes of an answer's opening show it. Fewer than the least may be chance.
const TELLING: usize = 32;
const LEAST: usize = 8;
/// Where the prompt has been seen to have the right length, it takes so many.
const TELLING_DESPITE_LENGTH: usize = 256;

#[derive(Default)]
pub struct Restart {
    /// How the client's passages begin, for as long as the new text begins in the same way.
    openings: Vec<String>,
    withheld: String,
    /// The first response went on with an opening again, so a second may do so too.
    is_loop: bool,
}

impl Restart {
    pub fn after(passages: [&str; 2]) -> Self {
        let opening = |passage: &str| {
            let passage = passage.trim();
            let telling = &passage[..passage.floor_char_boundary(TELLING)];
            // A list's next item may well begin as its first did.
            let is_unique = passage.rfind(telling) == Some(0) && telling.len() >= LEAST;
            is_unique
                .then(|| passage[..passage.floor_char_boundary(TELLING_DESPITE_LENGTH)].to_owned())
        };
        Self { openings: passages.into_iter().filter_map(opening).collect(), ..Self::default() }
    }

    /// `ahead` is what came next in the first response.
    pub fn note_ahead(&mut self, ahead: &str) {
        let repeats =
            |it: &String| ahead.trim_start().starts_with(&it[..it.floor_char_boundary(LEAST)]);
        self.is_loop = self.openings.iter().any(repeats);
    }

    /// Withholds `text` for as long as it might be an opening again.
    pub fn screen(
        &mut self,
        text: &mut String,
        is_last: bool,
        has_right_length: bool,
    ) -> Result<(), Diverged> {
        if self.openings.is_empty()
            || (self.is_loop && has_right_length && self.withheld.is_empty())
        {
            return Ok(());
        }
        self.withheld.push_str(&std::mem::take(text));
        let new = self.withheld.trim_start();
        let most = if has_right_length { TELLING_DESPITE_LENGTH } else { TELLING };
        if self.openings.iter().any(|it| new.starts_with(&it[..it.floor_char_boundary(most)])) {
            return Err(Diverged);
        }
        self.openings
            .retain(|it| !is_last && it.starts_with(new) && self.withheld.len() <= 2 * most);
        if self.openings.is_empty() {
            *text = std::mem::take(&mut self.withheld);
        }
        Ok(())
    }
}
