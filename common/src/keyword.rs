//! The error of parsing a word that must be one of a few, such as a namespace's kind.

/// The text is not one of the words that a setting accepts.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{setting} must be {choices}, not {text:?}")]
pub struct KeywordError {
    setting: &'static str,
    choices: &'static str,
    text: String,
}

impl KeywordError {
    /// `choices` lists the accepted words as the message shows them.
    #[doc(hidden)]
    pub fn new(setting: &'static str, choices: &'static str, text: &str) -> Self {
        Self { setting, choices, text: text.into() }
    }
}
