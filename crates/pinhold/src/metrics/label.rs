//! A pool's or a cache's name, and whether it is on show.

use std::sync::Arc;

use super::format::Figure;
use super::publisher::Publication;
use crate::{Error, Result};

const MAX_NAME_LEN: usize = 200;

/// What a builder was told.
#[derive(Clone, Debug, Default)]
pub(crate) struct Naming {
    pub(crate) name: Option<Arc<str>>,
    pub(crate) has_metrics: bool,
}

/// What each clone of a pool or a cache keeps.
#[derive(Clone, Default)]
pub(crate) struct Label {
    name: Option<Arc<str>>,
    _publication: Option<Arc<Publication>>,
}

impl Naming {
    pub(crate) fn check(&self, kind: &str) -> Result<()> {
        match self.name.as_deref().map(str::len) {
            None | Some(1..=MAX_NAME_LEN) => Ok(()),
            Some(len) => Err(Error::invalid(format!(
                "cannot give a {kind} a name of {len} bytes. Give 1 to {MAX_NAME_LEN}, or no name."
            ))),
        }
    }

    /// Has the `figures` shown, if the program or the operator asks for that, until the last clone
    /// of the result is dropped. They must take no lock.
    pub(crate) fn into_label(
        self,
        kind: &str,
        figures: impl Fn() -> Vec<Figure> + Send + 'static,
    ) -> Label {
        let is_shown = crate::settings::overrides().metrics.unwrap_or(self.has_metrics);
        let name = self.name.as_deref().unwrap_or_default();
        let publication = is_shown.then(|| Publication::new(kind, name, Box::new(figures)));
        Label { _publication: publication.map(Arc::new), name: self.name }
    }
}

impl Label {
    pub(crate) fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }
}
