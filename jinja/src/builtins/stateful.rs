//! `cycler` and `joiner`. Each keeps its state in a namespace, the one value that can change.

use std::sync::Arc;

use crate::python::{Args, Dict, Namespace, Result, Value, exception, required};

pub fn cycler(state: Arc<Namespace>, mut args: Args) -> Result<Value> {
    let items = std::mem::take(&mut args.positional);
    args.none()?;
    let current = required(items.first().cloned())?;
    *state.attributes() = Dict::of([
        ("items", Value::tuple(items)?),
        ("pos", Value::Int(0)),
        ("current", current),
        ("next", method(&state, "next")),
        ("reset", method(&state, "reset")),
    ])?;
    Ok(Value::Namespace(state))
}

pub fn joiner(state: Arc<Namespace>, args: Args) -> Result<Value> {
    let [separator] = args.bind(["sep"])?;
    let separator = separator.unwrap_or_else(|| ", ".into());
    *state.attributes() = Dict::of([("current", "".into()), ("sep", separator)])?;
    Ok(method(&state, "join"))
}

fn method(state: &Arc<Namespace>, name: &'static str) -> Value {
    Value::Method(Arc::new(Value::Namespace(Arc::clone(state))), name)
}

/// Gives the current item, and moves on.
pub fn call(state: &Namespace, name: &str, args: Args) -> Result<Value> {
    args.none()?;
    let mut state = state.attributes();
    let get = |key| state.get(key).cloned().unwrap_or(Value::UNDEFINED);
    let current = if name == "reset" { Value::None } else { get("current") };
    let next = if name == "join" {
        get("sep")
    } else {
        let items = get("items");
        let items = items.as_tuple().unwrap_or_default();
        let position = if name == "reset" { 0 } else { get("pos").count()?.saturating_add(1) };
        let position = position
            .checked_rem(items.len())
            .ok_or_else(|| exception!("nothing to cycle through"))?;
        state.insert("pos".into(), position.into())?;
        items[position].clone()
    };
    state.insert("current".into(), next).map(|()| current)
}
