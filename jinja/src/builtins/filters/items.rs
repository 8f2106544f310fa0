//! Filters for lists and dicts.

use std::iter::repeat_n;

use super::{flag, given, text};
use crate::builtins::predicates;
use crate::python::numbers::Arithmetic;
use crate::python::operators::{self, Comparison};
use crate::python::{
    Args, Buffer, Dict, Generator, Kind, Result, Value, access, collect, exception, meter, methods,
    print, required,
};

/// The `attribute` argument of a filter: a path such as `function.name`, or the item itself.
#[derive(Default)]
struct Getter {
    path: Vec<Value>,
    default: Option<Value>,
    ignore_case: bool,
}

impl Getter {
    fn new(attribute: Option<Value>) -> Result<Self> {
        let step = |step: &str| Ok(step.parse::<usize>().map_or_else(|_| step.into(), Value::from));
        let path = match given(attribute) {
            Some(Value::Str(path)) => {
                meter::scan(&path).and_then(|()| collect(path.split('.').map(step)))?
            }
            other => other.into_iter().collect(),
        };
        Ok(Self { path, ..Self::default() })
    }

    /// For comparing, which ignores case unless told otherwise.
    fn key(attribute: Option<Value>, case_sensitive: Option<Value>) -> Result<Self> {
        Ok(Self { ignore_case: !flag(case_sensitive), ..Self::new(attribute)? })
    }

    fn get(&self, item: &Value) -> Result<Value> {
        let mut value = item.clone();
        for step in &self.path {
            value = access::item(&value, step)?;
            if let Some(default) = self.default.as_ref().filter(|_| value.is_undefined()) {
                value = default.clone();
            }
        }
        match self.ignore_case && value.as_str().is_some() {
            true => text::method(&value, "lower", Args::default()),
            false => Ok(value),
        }
    }
}

/// The items with their keys, sorted by those.
fn sorted(
    items: Vec<Value>,
    key: impl Fn(&Value) -> Result<Value>,
    reverse: bool,
) -> Result<Vec<(Value, Value)>> {
    let keyed = items.into_iter().map(|item| Ok((key(&item)?, item))).collect::<Result<_>>()?;
    operators::sorted(keyed, |(key, _)| key, reverse)
}

fn without_keys(keyed: Vec<(Value, Value)>) -> Result<Value> {
    Value::list(keyed.into_iter().map(|(_, item)| item).collect())
}

pub fn sort(value: Value, args: Args) -> Result<Value> {
    let [reverse, case, attribute] = args.bind(["reverse", "case_sensitive", "attribute"])?;
    let attributes = match attribute {
        Some(Value::Str(paths)) => collect(paths.split(',').map(|path| Ok(path.into())))?,
        other => vec![other.unwrap_or(Value::None)],
    };
    let getters = attributes.into_iter().map(|path| Getter::key(Some(path), case.clone()));
    let getters = getters.collect::<Result<Vec<_>>>()?;
    let key = |item: &Value| Value::list(collect(getters.iter().map(|getter| getter.get(item)))?);
    without_keys(sorted(value.to_vec()?, key, flag(reverse))?)
}

pub fn dictsort(value: Value, args: Args) -> Result<Value> {
    let [case, by, reverse] = args.bind(["case_sensitive", "by", "reverse"])?;
    let by = by.as_ref().map_or(Ok("key"), Value::str)?;
    let index = ["key", "value"].iter().position(|name| *name == by);
    let index = index.ok_or_else(|| exception!("dictsort sorts by key or by value"))?;
    let key = Getter::key(Some(index.into()), case)?;
    without_keys(sorted(methods::pairs(value.dict()?)?, |pair| key.get(pair), flag(reverse))?)
}

pub fn groupby(value: Value, args: Args) -> Result<Value> {
    let [attribute, default, case] = args.bind(["attribute", "default", "case_sensitive"])?;
    let mut getter =
        Getter { default: given(default), ..Getter::key(Some(required(attribute)?), case)? };
    let mut groups: Vec<(Value, Vec<Value>)> = Vec::new();
    for (key, item) in sorted(value.to_vec()?, |item| getter.get(item), false)? {
        match groups.last_mut() {
            Some((last, items)) if operators::equal(last, &key)? => items.push(item),
            _ => groups.push((key, vec![item])),
        }
    }
    // A group is named as its first item spells it.
    getter.ignore_case = false;
    Value::list(collect(groups.into_iter().map(|(_, items)| {
        Value::seq(Kind::Group, vec![getter.get(&items[0])?, Value::list(items)?])
    }))?)
}

pub fn unique(value: Value, args: Args) -> Result<Value> {
    let [case, attribute] = args.bind(["case_sensitive", "attribute"])?;
    let (key, mut seen) = (Getter::key(attribute, case)?, Dict::default());
    Generator::of(|emit| {
        value.iter()?.try_for_each(|item| {
            let (item, before) = (item?, seen.len());
            seen.insert(key.get(&item)?, Value::None)?;
            if seen.len() > before { emit(item) } else { Ok(()) }
        })
    })
}

/// `min` and `max`.
pub fn extreme(value: &Value, args: Args, beats: Comparison) -> Result<Value> {
    let [case, attribute] = args.bind(["case_sensitive", "attribute"])?;
    let getter = Getter::key(attribute, case)?;
    let mut best: Option<(Value, Value)> = None;
    for item in value.iter()? {
        let item = item?;
        let key = getter.get(&item)?;
        if best.as_ref().map_or(Ok(true), |(best, _)| beats.holds(&key, best))? {
            best = Some((key, item));
        }
    }
    Ok(best.map_or(Value::UNDEFINED, |(_, item)| item))
}

pub fn sum(value: Value, args: Args) -> Result<Value> {
    let [attribute, start] = args.bind(["attribute", "start"])?;
    let (getter, start) = (Getter::new(attribute)?, start.unwrap_or(Value::Int(0)));
    if start.as_str().is_some() {
        return Err(exception!("sum cannot add strings"));
    }
    let add = |sum, item: Result<Value>| {
        operators::arithmetic(Arithmetic::Add, &sum, &getter.get(&item?)?)
    };
    value.iter()?.try_fold(start, add)
}

pub fn join(value: Value, args: Args) -> Result<Value> {
    let [separator, attribute] = args.bind(["d", "attribute"])?;
    let (separator, getter) = (separator.unwrap_or(Value::UNDEFINED), Getter::new(attribute)?);
    Buffer::build(|out| {
        for (index, item) in value.iter()?.enumerate() {
            print::write(out, if index > 0 { &separator } else { &Value::UNDEFINED })?;
            print::write(out, &getter.get(&item?)?)?;
        }
        Ok(())
    })
}

pub fn map(value: Value, mut args: Args) -> Result<Value> {
    Generator::of(|emit| {
        if !value.is_true() {
            return Ok(());
        }
        let Some(name) = args.shift() else {
            let [attribute, default] = args.bind(["attribute", "default"])?;
            let getter =
                Getter { default: given(default), ..Getter::new(Some(required(attribute)?))? };
            return value.iter()?.try_for_each(|item| emit(getter.get(&item?)?));
        };
        value.iter()?.try_for_each(|item| emit(call_by_name(super::find, &name, item?, &args)?))
    })
}

/// `select`, `reject`, `selectattr` and `rejectattr`.
pub fn select(value: &Value, mut args: Args, by_attribute: bool, keep: bool) -> Result<Value> {
    Generator::of(|emit| {
        if !value.is_true() {
            return Ok(());
        }
        let getter = Getter::new(by_attribute.then(|| required(args.shift())).transpose()?)?;
        let name = args.shift();
        value.iter()?.try_for_each(|item| {
            let item = item?;
            let holds = match (&name, getter.get(&item)?) {
                (Some(name), tested) => call_by_name(predicates::find, name, tested, &args)?,
                (None, tested) => tested.is_true(),
            };
            if holds == keep { emit(item) } else { Ok(()) }
        })
    })
}

fn call_by_name<T, F: Fn(Value, Args) -> Result<T>>(
    find: fn(&str) -> Option<F>,
    name: &Value,
    value: Value,
    args: &Args,
) -> Result<T> {
    let function =
        find(name.str()?).ok_or_else(|| exception!("an unknown filter or test is named"))?;
    meter::spend(args.positional.len() + args.keywords.len())?;
    meter::nested(|| function(value, args.clone()))
}

/// The `items` filter, which unlike the method takes undefined for an empty dict.
pub fn entries(value: Value, args: Args) -> Result<Value> {
    args.none()?;
    Generator::of(|emit| match value {
        Value::Undefined(_) => Ok(()),
        _ => methods::pairs(value.dict()?)?.into_iter().try_for_each(emit),
    })
}

pub fn last(value: Value, args: Args) -> Result<Value> {
    args.none()?;
    match &value {
        Value::Seq(seq) => Ok(seq.items.last().cloned().unwrap_or(Value::UNDEFINED)),
        Value::Str(_) | Value::Markup(_) => access::item(&value, &Value::Int(-1)),
        Value::Generator(_) => Err(value.is_not("a list")),
        _ => Ok(value.to_vec()?.pop().unwrap_or(Value::UNDEFINED)),
    }
}

pub fn reverse(value: Value, args: Args) -> Result<Value> {
    args.none()?;
    if value.as_str().is_some() {
        return access::slice(&value, &[Value::None, Value::None, Value::Int(-1)]);
    }
    let mut items = value.to_vec()?.into_iter().rev();
    match value {
        Value::Generator(_) => Value::list(items.collect()),
        _ => Generator::of(|emit| items.try_for_each(emit)),
    }
}

pub fn batch(value: Value, args: Args) -> Result<Value> {
    let [size, fill] = args.bind(["linecount", "fill_with"])?;
    let (size, fill) = (positive(size)?, given(fill));
    Generator::of(|emit| {
        value.to_vec()?.chunks(size).try_for_each(|row| emit(padded(row, size, &fill)?))
    })
}

/// The `slice` filter.
pub fn columns(value: Value, args: Args) -> Result<Value> {
    let [count, fill] = args.bind(["slices", "fill_with"])?;
    let (count, fill) = (positive(count)?, given(fill));
    Generator::of(|emit| {
        let items = value.to_vec()?;
        let (size, longer) = (items.len() / count, items.len() % count);
        let start = |column: usize| column * size + column.min(longer);
        (0..count)
            .try_for_each(|at| emit(padded(&items[start(at)..start(at + 1)], size + 1, &fill)?))
    })
}

fn positive(argument: Option<Value>) -> Result<usize> {
    Some(required(argument)?.count()?)
        .filter(|&n| n > 0)
        .ok_or_else(|| exception!("a size must be positive"))
}

fn padded(items: &[Value], size: usize, fill: &Option<Value>) -> Result<Value> {
    let padding = fill.iter().flat_map(|fill| repeat_n(fill, size - items.len()));
    Value::list(collect(items.iter().chain(padding).cloned().map(Ok))?)
}
