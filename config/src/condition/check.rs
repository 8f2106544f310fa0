//! Finds each part of a condition that could never work, and bounds what the whole costs.

use cel::IdedExpr;
use cel::common::ast::operators as op;
use cel::common::ast::{CallExpr, ComprehensionExpr, Expr, LiteralValue, SourceInfo};
use http::HeaderName;

use super::CompileError;
use super::facts::VARIABLES;
use super::prepare::{literal_text, pattern};
use super::types::{self, FUNCTIONS, Scalar, Type};
use crate::suggest;

/// A step is one operator or value, worked out once.
const MAX_STEPS: usize = 10_000;
/// The rounds that a loop over the headers counts as.
const HEADER_ROUNDS: usize = 100;

const BOOL: Type = Type::One(Scalar::Bool);

/// Also turns whole numbers into decimals wherever the two meet.
pub(super) fn check(
    expression: &mut IdedExpr,
    places: &SourceInfo,
) -> Result<(), Vec<CompileError>> {
    let mut checker =
        Checker { places, errors: Vec::new(), bound: Vec::new(), repeats: 1, steps: 0 };
    if let Some(found) = checker.type_of(expression).filter(|&found| found != BOOL) {
        let message = format!("a condition must be true or false, and this is {found}");
        checker.errors.push(CompileError {
            span: None,
            message,
            help: Some(types::COMPARE.into()),
        });
    }
    if checker.steps > MAX_STEPS {
        checker.errors.push(CompileError {
            span: None,
            message: format!("this condition could take over {MAX_STEPS} steps for one request"),
            help: Some("use `in`, or name the headers, in place of a loop within a loop".into()),
        });
    }
    if checker.errors.is_empty() { Ok(()) } else { Err(checker.errors) }
}

/// A method's `None` means that an error has been noted, so what contains it isn't blamed too.
struct Checker<'a> {
    places: &'a SourceInfo,
    errors: Vec<CompileError>,
    /// The variables of the loops that we are in.
    bound: Vec<(String, Type)>,
    /// How often those loops can run what is being checked.
    repeats: usize,
    steps: usize,
}

impl Checker<'_> {
    fn type_of(&mut self, node: &mut IdedExpr) -> Option<Type> {
        self.steps = self.steps.saturating_add(self.repeats);
        let id = node.id;
        match &mut node.expr {
            Expr::Literal(LiteralValue::Boolean(_)) => Some(BOOL),
            Expr::Literal(LiteralValue::Int(_)) => Some(Type::One(Scalar::Int)),
            Expr::Literal(LiteralValue::Double(_)) => Some(Type::One(Scalar::Double)),
            Expr::Literal(LiteralValue::String(_)) => Some(Type::One(Scalar::Text)),
            Expr::Literal(LiteralValue::Null) => {
                let help = "ask for a header with `\"x-team\" in headers`".to_owned();
                self.error(id, "nothing about a request is null", Some(help))
            }
            Expr::Ident(name) => self.variable(id, name),
            Expr::List(list) => self.list(id, &mut list.elements),
            Expr::Call(call) => self.call(id, call),
            Expr::Comprehension(each) => self.repeat(id, each),
            Expr::Select(select) => match self.type_of(&mut select.operand) {
                Some(Type::Headers) => (self.header_name(id, &select.field))
                    .and(Some(if select.test { BOOL } else { Type::One(Scalar::Text) })),
                Some(other) => self.error(id, &format!("{other} has no `{}`", select.field), None),
                None => None,
            },
            _ => self.error(id, "a rule's values are text, numbers, booleans and lists", None),
        }
    }

    fn variable(&mut self, id: u64, name: &str) -> Option<Type> {
        let bound = self.bound.iter().rev().map(|(name, found)| (name.as_str(), *found));
        if let Some((_, found)) = bound.chain(VARIABLES).find(|(known, _)| *known == name) {
            return Some(found);
        }
        let before =
            self.places.offset_for(id).and_then(|(at, _)| self.places.source.get(..at as usize));
        let word = before.and_then(|text| text.rsplit([' ', '(', '!']).next()).unwrap_or_default();
        let help = if word.starts_with("headers.") && word.ends_with('-') {
            "a name with `-` goes in brackets: `headers[\"x-team\"]`, or `\"x-team\" in headers`"
                .into()
        } else if let Some(known) = suggest::closest(name, ["true", "false"]) {
            format!("did you mean `{known}`?")
        } else {
            let known = VARIABLES.map(|(name, _)| name);
            suggest::closest_or_all(name, &known, "text needs quotes; the variables are")
        };
        // It may be a key that lacks its quotes.
        let name = if super::may_hold_secret(&self.places.source) { "***" } else { name };
        self.error(id, &format!("unknown variable `{name}`"), Some(help))
    }

    fn list(&mut self, id: u64, items: &mut [IdedExpr]) -> Option<Type> {
        let found = self.types_of(items.iter_mut())?;
        let mut scalars = found.iter().map(|found| match found {
            Type::One(scalar) => Some(*scalar),
            _ => None,
        });
        let first = scalars.next().unwrap_or(Some(Scalar::Text));
        let Some(common) = scalars.fold(first, |common, next| common?.with(next?)) else {
            return self.error(id, "a list holds only text, only numbers or only booleans", None);
        };
        widen(items, &found);
        Some(Type::List(common, items.len()))
    }

    fn call(&mut self, id: u64, call: &mut CallExpr) -> Option<Type> {
        let CallExpr { func_name: name, target, args } = call;
        let found = self.types_of(target.as_deref_mut().into_iter().chain(args.iter_mut()));
        let is_operator = op_symbol(name).is_some();
        if !is_operator && !FUNCTIONS.contains(&name.as_str()) {
            let help = suggest::closest_or_all(name, &FUNCTIONS, "the functions are");
            return self.error_at_name(id, name, &format!("unknown function `{name}`"), Some(help));
        }
        let found = found?;
        let Some(result) = types::result(name, target.is_some(), &found) else {
            let given = suggest::list(found.iter().map(Type::to_string), "and");
            let given = if given.is_empty() { "nothing".into() } else { given };
            let message = format!("`{}` can't take {given}", op_symbol(name).unwrap_or(name));
            return self.error_at_name(id, name, &message, types::advice(name, &found));
        };
        match (name.as_str(), &found[..], &args[..]) {
            (op::INDEX, [Type::Headers, _], [_, key]) | (op::IN, [_, Type::Headers], [key, _]) => {
                literal_text(key).map_or(Some(()), |header| self.header_name(key.id, header))?;
            }
            ("matches", _, [.., given]) => self.pattern(given)?,
            _ if is_operator => widen(args, &found),
            _ => {}
        }
        Some(result)
    }

    /// The parser has turned `exists`, `all` and `exists_one` into loops.
    fn repeat(&mut self, id: u64, each: &mut ComprehensionExpr) -> Option<Type> {
        let (item, count) = match self.type_of(&mut each.iter_range)? {
            Type::List(item, count) => (item, count),
            Type::Headers => (Scalar::Text, HEADER_ROUNDS),
            other => return self.error(id, &format!("{other} has no items to go through"), None),
        };
        // Chained, these could double a text's size at each link.
        let so_far @ Type::One(_) = self.type_of(&mut each.accu_init)? else {
            let help = "use `exists`, `exists_one` or `all`".to_owned();
            return self.error(id, "a rule can't use `map` or `filter`", Some(help));
        };
        if each.iter_var == "headers" {
            return self.error(id, "a loop's variable can't be named `headers`", None);
        }
        let (outer_bound, outer_repeats) = (self.bound.len(), self.repeats);
        self.bound.push((each.accu_var.clone(), so_far));
        self.bound.push((each.iter_var.clone(), Type::One(item)));
        self.repeats = self.repeats.saturating_mul(count);
        let step = self.type_of(&mut each.loop_step);
        self.bound.truncate(outer_bound);
        self.repeats = outer_repeats;
        step.and(Some(BOOL))
    }

    fn header_name(&mut self, id: u64, name: &str) -> Option<()> {
        match HeaderName::try_from(name) {
            Ok(lower) if lower.as_str() == name => Some(()),
            Ok(lower) => {
                self.error(id, "header names are in lower case", Some(format!("write `{lower}`")))
            }
            Err(_) => self.error(id, "no header can have this name", None),
        }
    }

    fn pattern(&mut self, given: &IdedExpr) -> Option<()> {
        let Some(text) = literal_text(given) else {
            return self.error(given.id, "a pattern must be written out, in quotes", None);
        };
        let Err(error) = pattern(text) else { return Some(()) };
        // The lines before the last quote the pattern.
        let why = error.to_string();
        let why = why.lines().last().unwrap_or_default().trim_start_matches("error: ");
        self.error(given.id, &format!("this pattern can't be used: {why}"), None)
    }

    /// Checks all of them, even after an error.
    fn types_of<'n>(&mut self, nodes: impl Iterator<Item = &'n mut IdedExpr>) -> Option<Vec<Type>> {
        let found: Vec<_> = nodes.map(|node| self.type_of(node)).collect();
        found.into_iter().collect()
    }

    fn error<T>(&mut self, id: u64, message: &str, help: Option<String>) -> Option<T> {
        let span =
            self.places.offset_for(id).map(|(first, last)| first as usize..last as usize + 1);
        self.errors.push(CompileError { span, message: message.to_owned(), help });
        None
    }

    /// The parser places a function's call at its bracket.
    fn error_at_name<T>(
        &mut self,
        id: u64,
        name: &str,
        message: &str,
        help: Option<String>,
    ) -> Option<T> {
        self.error::<T>(id, message, help);
        let span = self.errors.last_mut()?.span.as_mut()?;
        *span = self.places.source.get(..span.start)?.strip_suffix(name)?.len()..span.start;
        None
    }
}

/// If any of `nodes` is a decimal, makes the whole numbers among them decimals too.
fn widen(nodes: &mut [IdedExpr], types: &[Type]) {
    if !types.contains(&Type::One(Scalar::Double)) {
        return;
    }
    for (node, _) in nodes.iter_mut().zip(types).filter(|(_, of)| **of == Type::One(Scalar::Int)) {
        let args = vec![std::mem::take(node)];
        node.expr = Expr::Call(CallExpr { func_name: "double".into(), target: None, args });
    }
}

/// An operator as it is typed: the parser calls `==` `_==_`.
fn op_symbol(name: &str) -> Option<&str> {
    match name {
        op::IN => Some("in"),
        op::INDEX => Some("[...]"),
        op::CONDITIONAL => Some("?"),
        _ => name
            .ends_with('_')
            .then(|| name.trim_matches('_'))
            .filter(|symbol| !symbol.is_empty() && !symbol.contains(char::is_alphanumeric)),
    }
}
