//! Works out a condition for a request whose body could not be read.
//!
//! Leaving the body's variables unset would not do. The interpreter would report that as an error,
//! just as it does a missing header, and the two mean opposite things: a missing header meets no
//! comparison, and an unknown model might meet any. So each part of the condition gets the set of
//! results that some body could give it.
//!
//! Parts are taken to be independent, so `stream && !stream` counts as possible. A result may be
//! listed that no body gives, but none is ever left out.

use std::sync::atomic::{AtomicBool, Ordering};

use cel::common::ast::operators as op;
use cel::common::ast::{ComprehensionExpr, Expr};
use cel::common::value::CowVal;
use cel::context::VariableResolver;
use cel::{Context, IdedExpr, Value};

use super::facts::{Variables, is_from_body};

/// The results that an expression can have. A value that is no boolean counts as true and false.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Outcomes {
    is_true: bool,
    is_false: bool,
    fails: bool,
}

impl Outcomes {
    const TRUE: Self = Self { is_true: true, is_false: false, fails: false };
    const FALSE: Self = Self { is_true: false, is_false: true, fails: false };
    const VALUE: Self = Self { is_true: true, is_false: true, fails: false };
    const ANY: Self = Self { is_true: true, is_false: true, fails: true };
    pub(super) const ERROR: Self = Self { is_true: false, is_false: false, fails: true };

    /// Whether some body might meet the condition.
    pub fn may_hold(self) -> bool {
        self.is_true
    }

    /// Whether every body meets it.
    pub fn must_hold(self) -> bool {
        self == Self::TRUE
    }

    fn not(self) -> Self {
        Self { is_true: self.is_false, is_false: self.is_true, ..self }
    }

    /// In CEL, false on either side hides an error on the other.
    fn and(self, other: Self) -> Self {
        let shows_error = |side: Self| side.is_true || side.fails;
        Self {
            is_true: self.is_true && other.is_true,
            is_false: self.is_false || other.is_false,
            fails: (self.fails && shows_error(other)) || (other.fails && shows_error(self)),
        }
    }

    fn or(self, other: Self) -> Self {
        self.not().and(other.not()).not()
    }

    /// `self ? yes : no`.
    fn choose(self, yes: Self, no: Self) -> Self {
        let either =
            |has: fn(Self) -> bool| (self.is_true && has(yes)) || (self.is_false && has(no));
        Self {
            is_true: either(|it| it.is_true),
            is_false: either(|it| it.is_false),
            fails: self.fails || either(|it| it.fails),
        }
    }
}

/// Gives the route and the headers, and notes when the interpreter asks for anything else.
pub(super) struct WithoutBody<'a> {
    known: Variables<'a>,
    asked_for_body: AtomicBool,
}

impl VariableResolver for WithoutBody<'_> {
    fn resolve<'b>(&'b self, name: &str) -> Option<CowVal<'b, 'b>> {
        if is_from_body(name) {
            self.asked_for_body.store(true, Ordering::Relaxed);
            return None;
        }
        self.known.resolve(name)
    }
}

impl<'a> WithoutBody<'a> {
    pub fn new(known: Variables<'a>) -> Self {
        Self { known, asked_for_body: AtomicBool::new(false) }
    }

    /// `context` must get its variables from `self`.
    pub fn outcomes(&self, node: &IdedExpr, context: &Context) -> Outcomes {
        let of = |node| self.outcomes(node, context);
        if let Expr::Call(call) = &node.expr {
            match (call.func_name.as_str(), &call.args[..]) {
                (op::LOGICAL_NOT, [inner]) => return of(inner).not(),
                (op::LOGICAL_AND, [left, right]) => return of(left).and(of(right)),
                (op::LOGICAL_OR, [left, right]) => return of(left).or(of(right)),
                (op::CONDITIONAL, [test, yes, no]) => return of(test).choose(of(yes), of(no)),
                _ => {}
            }
        }
        match (self.evaluate(node, context), &node.expr) {
            (Some(Ok(Value::Bool(true))), _) => Outcomes::TRUE,
            (Some(Ok(Value::Bool(false))), _) => Outcomes::FALSE,
            (Some(Ok(_)), _) => Outcomes::VALUE,
            (Some(Err(_)), _) => Outcomes::ERROR,
            (None, Expr::Call(call)) => {
                self.of_operands(call.target.as_deref().into_iter().chain(&call.args), context)
            }
            (None, Expr::List(list)) => self.of_operands(list.elements.iter(), context),
            (None, Expr::Comprehension(each)) => {
                self.of_loop(each, context).unwrap_or(Outcomes::ANY)
            }
            (None, _) => Outcomes::ANY,
        }
    }

    /// `None` if the result may depend on the body.
    fn evaluate(&self, node: &IdedExpr, context: &Context) -> Option<cel::ResolveResult> {
        let result = context.resolve(node);
        (!self.asked_for_body.swap(false, Ordering::Relaxed)).then_some(result)
    }

    /// An operand that fails makes the whole fail, as in `model == headers["x-absent"]`.
    fn of_operands<'n>(
        &self,
        mut operands: impl Iterator<Item = &'n IdedExpr>,
        context: &Context,
    ) -> Outcomes {
        let fails = operands.any(|operand| self.outcomes(operand, context) == Outcomes::ERROR);
        if fails { Outcomes::ERROR } else { Outcomes::ANY }
    }

    /// Tries the loop's test on each item. `None` if the items are not known.
    fn of_loop(&self, each: &ComprehensionExpr, context: &Context) -> Option<Outcomes> {
        let items: Vec<Value> = match self.evaluate(&each.iter_range, context)? {
            Ok(Value::List(items)) => items.to_vec(),
            Ok(Value::Map(headers)) => headers.map.keys().map(Value::from).collect(),
            Ok(_) => return None,
            Err(_) => return Some(Outcomes::ERROR),
        };
        let for_each = |test| {
            items.iter().map(move |item| {
                let mut context = context.new_inner_scope();
                context.add_variable_from_value(&each.iter_var, item.clone());
                self.outcomes(test, &context)
            })
        };
        // The parser writes `all`, `exists` and `exists_one` as these steps.
        let Expr::Call(step) = &each.loop_step.expr else { return None };
        match (step.func_name.as_str(), &step.args[..]) {
            (op::LOGICAL_AND, [_, test]) => {
                Some(for_each(test).fold(Outcomes::TRUE, Outcomes::and))
            }
            (op::LOGICAL_OR, [_, test]) => Some(for_each(test).fold(Outcomes::FALSE, Outcomes::or)),
            (op::CONDITIONAL, [test, ..]) => {
                Some(for_each(test).fold(Outcomes::FALSE, Outcomes::or)).filter(|any| !any.is_true)
            }
            _ => None,
        }
    }
}
