//! What the tests ask, and what the mock models write.

/// A mock backend follows its script for prompts that hold this, and answers any other sanely.
pub const QUESTION: &str = "Tell me of the lighthouse keeper.";
/// Ends the question in a completion's prompt. What follows is the start of the answer.
pub const ANSWER_LABEL: &str = "\nAnswer:\n";
/// The healthy answer. Nothing in it repeats, and some characters take several tokens.
pub const STORY: &str = "The keeper climbed 214 steps each evening, carrying oil and a café \
    crème.\n\nShips from 上海 passed  quietly below; none ran aground 🌊 while his lamp burned.";
pub const BEFORE_LOOP: &str = "The keeper climbed 214 steps each evening,";
pub const THOUGHT: &str = "They want a short tale, so mention stairs and vessels, then finish.";
pub const TOOL_CALLS: &str =
    "<tool_call>log={\"keeper\":\"上海\"}</tool_call><tool_call>log={\"steps\":214}</tool_call>";
/// Pages of text without a loop.
pub const PROSE: &str = include_str!("../../../LICENSE");

/// [`STORY`] after [`THOUGHT`], as a reasoning model writes it.
pub fn story_with_reasoning() -> String {
    format!("<think>\n{THOUGHT}\n</think>\n\n{STORY}")
}

/// A right answer that looks like a loop: `count` items that differ only in a number.
pub fn checklist(count: usize) -> String {
    let item = |day| format!("- On day {day}, trim the wick and polish the lens.\n");
    std::iter::once("His duties:\n".to_owned()).chain((1..=count).map(item)).collect()
}

/// A setting under which a tool call goes out as it comes, so that a fault can strike inside one.
pub const CALLS_FLOW: &str = "guard.max_call_hold = '0s'\n";
