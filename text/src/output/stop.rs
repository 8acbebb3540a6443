//! Finding a client's stop strings in text that arrives in pieces.

/// Holds back only what could still turn out to begin a stop string.
#[derive(Clone, Debug, Default)]
pub struct StopStrings {
    strings: Vec<String>,
    held: String,
    found: Option<String>,
}

impl StopStrings {
    /// Empty strings are ignored.
    pub fn new(strings: &[String]) -> Self {
        Self { strings: strings.iter().filter(|string| !string.is_empty()).cloned().collect(), ..Self::default() }
    }

    pub fn found(&self) -> bool {
        self.found.is_some()
    }

    /// The one that ended the text.
    pub fn which(&self) -> Option<&str> {
        self.found.as_deref()
    }

    /// The text that is now known to come before any stop string. Of several, the first to end counts, so that the
    /// result doesn't depend on how the text was cut.
    pub fn push(&mut self, text: &str) -> String {
        self.held.push_str(text);
        let places =
            self.strings.iter().filter_map(|stop| self.held.find(stop.as_str()).map(|at| (at + stop.len(), at, stop)));
        if let Some((_, start, stop)) = places.min() {
            self.found = Some(stop.clone());
            self.held.truncate(start);
            return self.flush();
        }
        let may_begin = |&at: &usize| self.strings.iter().any(|stop| stop.starts_with(&self.held[at..]));
        let safe = self.held.char_indices().map(|(at, _)| at).find(may_begin).unwrap_or(self.held.len());
        self.held.drain(..safe).collect()
    }

    pub fn flush(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn however_text_is_cut_it_ends_before_the_first_stop_string_to_be_completed() {
        let mut random = fastrand::Rng::with_seed(12);
        let mut text = |most: usize| -> String {
            (0..random.usize(0..=most)).map(|_| random.choice(['a', 'b', 'é']).unwrap()).collect()
        };
        for _ in 0..3000 {
            let (stops, pieces) = ([text(6), text(4)], [(); 6].map(|()| text(3)));
            let whole = pieces.concat();
            let ends = (1..=whole.len()).filter(|&end| whole.is_char_boundary(end));
            let cut = ends.into_iter().find_map(|end| {
                stops
                    .iter()
                    .filter(|stop| !stop.is_empty() && whole[..end].ends_with(*stop))
                    .map(|stop| end - stop.len())
                    .min()
            });
            let (mut scanner, mut released) = (StopStrings::new(&stops), String::new());
            for piece in &pieces {
                if !scanner.found() {
                    released += &scanner.push(piece);
                }
            }
            assert_eq!(
                (scanner.found(), released + &scanner.flush()),
                (cut.is_some(), whole[..cut.unwrap_or(whole.len())].into())
            );
        }
    }
}
