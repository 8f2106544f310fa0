//! Expressions.

use super::Renderer;
use crate::ast::{Applied, Expr};
use crate::python::numbers::Arithmetic;
use crate::python::{
    Args, Buffer, Dict, Result, Value, access, exception, meter, operators, print,
};

impl<'a> Renderer<'a> {
    pub(super) fn eval(&mut self, expr: &'a Expr) -> Result<Value> {
        match expr {
            Expr::Constant(value) => meter::spend(1).map(|()| value.clone()),
            Expr::Name(symbol) => meter::spend(1).and_then(|()| self.lookup(*symbol).cloned()),
            _ => meter::nested(|| self.compound(expr)),
        }
    }

    pub(super) fn eval_all(
        &mut self,
        exprs: impl IntoIterator<Item = &'a Expr>,
    ) -> Result<Vec<Value>> {
        exprs.into_iter().map(|expr| self.eval(expr)).collect()
    }

    /// Applies a filter or a test.
    pub(super) fn apply<T>(
        &mut self,
        applied: &'a Applied<fn(Value, Args) -> Result<T>>,
        value: Value,
    ) -> Result<T> {
        let unknown = || exception!("unknown filter or test `{}`", applied.name);
        applied.function.ok_or_else(unknown)?(value, self.arguments(&applied.arguments)?)
    }

    fn compound(&mut self, expr: &'a Expr) -> Result<Value> {
        match expr {
            Expr::Constant(_) | Expr::Name(_) => self.eval(expr),
            Expr::Seq(kind, items) => Value::seq(*kind, self.eval_all(items)?),
            Expr::Dict(entries) => {
                let mut dict = Dict::default();
                for (key, value) in entries {
                    dict.insert(self.eval(key)?, self.eval(value)?)?;
                }
                Ok(dict.into())
            }
            Expr::Attribute(value, name) => match self.eval(value)? {
                Value::Loop(handle) => self.loop_attribute(handle, name),
                value => access::attribute(&value, name),
            },
            Expr::Item(value, key) => match (self.eval(value)?, self.eval(key)?) {
                (Value::Loop(handle), Value::Str(name)) => self.loop_attribute(handle, &name),
                (value, key) => access::item(&value, &key),
            },
            Expr::Slice(value, bounds) => {
                let [start, stop, step] = &**bounds;
                let value = self.eval(value)?;
                access::slice(&value, &[self.eval(start)?, self.eval(stop)?, self.eval(step)?])
            }
            Expr::Call(callee, arguments) => {
                let (callee, args) = (self.eval(callee)?, self.arguments(arguments)?);
                self.call(&callee, args)
            }
            Expr::Filter(value, filter) => self.eval(value).and_then(|v| self.apply(filter, v)),
            Expr::Test(value, test) => {
                self.eval(value).and_then(|v| self.apply(test, v)).map(Value::Bool)
            }
            Expr::Not(value) => Ok((!self.eval(value)?.is_true()).into()),
            Expr::Sign(factor, value) => {
                let (factor, value) = (Value::Int((*factor).into()), self.eval(value)?);
                Arithmetic::Multiply
                    .apply(&factor, &value)
                    .ok_or_else(|| value.is_not("a number"))?
            }
            Expr::Arithmetic(first, rest) => {
                rest.iter().try_fold(self.eval(first)?, |left, (operator, right)| {
                    operators::arithmetic(*operator, &left, &self.eval(right)?)
                })
            }
            Expr::Concat(parts) => {
                let parts = self.eval_all(parts)?;
                Buffer::build(|out| parts.iter().try_for_each(|part| print::write(out, part)))
            }
            Expr::Compare(first, rest) => {
                let mut left = self.eval(first)?;
                for (comparison, right) in rest {
                    let right = self.eval(right)?;
                    if !comparison.holds(&left, &right)? {
                        return Ok(false.into());
                    }
                    left = right;
                }
                Ok(true.into())
            }
            Expr::Until(truth, operands) => {
                let mut value = Value::UNDEFINED;
                for operand in operands {
                    value = self.eval(operand)?;
                    if value.is_true() == *truth {
                        break;
                    }
                }
                Ok(value)
            }
            Expr::Conditional(parts) => {
                let [condition, then, otherwise] = &**parts;
                let chosen = if self.eval(condition)?.is_true() { then } else { otherwise };
                self.eval(chosen)
            }
        }
    }
}
