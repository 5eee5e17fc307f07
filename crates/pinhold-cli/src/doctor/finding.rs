//! The result of one check.

use serde_json::{Value, json};

pub(super) struct Finding {
    pub(super) status: &'static str,
    pub(super) detail: String,
    pub(super) fix: Option<String>,
    /// The figures in `detail`, for programs.
    pub(super) facts: Value,
}

impl Finding {
    pub(super) fn ok(detail: impl Into<String>) -> Self {
        Self { status: "ok", detail: detail.into(), fix: None, facts: json!({}) }
    }

    /// The feature works, but will hold a large job back.
    pub(super) fn limited(detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { status: "limited", fix: Some(fix.into()), ..Self::ok(detail) }
    }

    pub(super) fn missing(detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { status: "missing", ..Self::limited(detail, fix) }
    }

    /// Splits one of pinhold's errors: its first sentence is the cause, and the rest is the fix.
    pub(super) fn refused(error: &dyn std::fmt::Display, general_fix: &str) -> Self {
        let message = format!("{error:#}");
        let (cause, fix) = message.split_once(". ").unwrap_or((&message, general_fix));
        Self::missing(cause, fix)
    }

    pub(super) fn with(self, facts: Value) -> Self {
        Self { facts, ..self }
    }
}
