//! Global functions. The renderer itself runs those that need its state.

use crate::python::{Args, Dict, Exception, Kind, Result, Value, exception, print, required};

const NAMES: [&str; 8] =
    ["range", "dict", "namespace", "raise_exception", "strftime_now", "cycler", "joiner", "lipsum"];
/// The limit of Jinja's sandbox.
const MAX_RANGE: usize = 100_000;

pub fn find(name: &str) -> Option<Value> {
    NAMES.into_iter().find(|known| *known == name).map(Value::Function)
}

pub fn call(name: &str, args: Args) -> Result<Value> {
    match name {
        "range" => range(args),
        "dict" => dict(args).map(Value::from),
        "raise_exception" => Err(Exception::new(&print::to_text(&args.one("message")?)?)),
        _ => Err(exception!("the function `{name}` is not supported")),
    }
}

fn range(args: Args) -> Result<Value> {
    let [first, second, step] = args.unnamed()?;
    let first = required(first)?.int()?;
    let (start, stop) =
        second.map_or(Ok((0, first)), |stop| stop.int().map(|stop| (first, stop)))?;
    let step = step.map_or(Ok(1), |step| step.int())?;
    if step == 0 {
        return Err(exception!("a range's step cannot be zero"));
    }
    let numbers = std::iter::successors(Some(start), |number| number.checked_add(step));
    let numbers =
        numbers.take_while(|&number| if step > 0 { number < stop } else { number > stop });
    let items: Vec<_> = numbers.take(MAX_RANGE + 1).map(Value::Int).collect();
    if items.len() > MAX_RANGE {
        return Err(exception!("a range has more than {MAX_RANGE} items"));
    }
    let bounds = [start, stop, step].into_iter().flat_map(i32::try_from).collect::<Vec<_>>();
    Value::seq(Kind::Range(bounds.try_into().ok()), items)
}

/// Python's `dict(…)`: a mapping or pairs, then keywords.
pub fn dict(mut args: Args) -> Result<Dict> {
    let keywords = std::mem::take(&mut args.keywords);
    let mut dict = Dict::default();
    match args.unnamed()? {
        [Some(Value::Dict(source))] => dict = source.filtered(|_, _| true)?,
        [Some(undefined @ Value::Undefined(_))] => return Err(undefined.is_not("a mapping")),
        [Some(pairs)] => {
            for pair in pairs.iter()? {
                let pair = <[Value; 2]>::try_from(pair?.to_vec()?);
                let [key, value] = pair.map_err(|_| exception!("a dict is made of pairs"))?;
                dict.insert(key, value)?;
            }
        }
        [None] => {}
    }
    keywords.into_iter().try_for_each(|(key, value)| dict.insert(Value::Str(key), value))?;
    Ok(dict)
}
