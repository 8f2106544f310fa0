//! What is done about each kind of broken answer.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What a kind of broken answer leads to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum OnBroken {
    /// Ask for a second answer, and keep the first if that is broken too.
    #[default]
    Retry,
    /// Count it.
    Observe,
    /// Don't look for it.
    Off,
}

macro_rules! checks {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// What is done about each kind of broken answer.
        #[derive(Clone, Copy, Debug, Default, Deserialize, Serialize, JsonSchema)]
        #[serde(default, deny_unknown_fields)]
        #[non_exhaustive]
        pub struct Checks {
            $($(#[$doc])* pub $name: OnBroken,)*
        }

        impl Checks {
            /// Whether nothing is looked for.
            pub fn are_off(&self) -> bool {
                $(self.$name == OnBroken::Off)&&*
            }
        }

        #[derive(Debug, Default, Deserialize, JsonSchema)]
        #[serde(default, deny_unknown_fields)]
        pub(crate) struct CheckOverrides {
            $($name: Option<OnBroken>,)*
        }

        impl CheckOverrides {
            pub fn apply(&self, checks: &mut Checks) {
                $(checks.$name = self.$name.unwrap_or(checks.$name);)*
            }
        }
    };
}

checks! {
    /// A call with an unknown name or bad arguments, or one that the request forbids or demands.
    tool_call,
    /// A call that is left as text.
    lost_call,
    /// The same call many times in one answer, or turn after turn.
    repeated_calls,
    /// A control token in the text, or turns that the model made up.
    markup,
    /// Text that isn't the JSON that was asked for.
    format,
    /// No content and no call.
    empty,
    /// Random tokens, scattered U+FFFD, or chunks that resend the whole answer.
    gibberish,
}
