//! Calls of macros, methods and global functions.

use std::sync::Arc;

use super::Renderer;
use crate::ast::{Arguments, CALLER, KWARGS, Macro, Passing, VARARGS};
use crate::builtins::{functions, stateful};
use crate::clock::LocalTime;
use crate::python::{
    Args, Buffer, Dict, Missing, Namespace, Result, Value, exception, meter, methods,
};

/// Bounds what `*items` and `**entries` can spread into one call.
const MAX_ARGUMENTS: usize = 1000;

impl<'a> Renderer<'a> {
    pub(super) fn arguments(&mut self, arguments: &'a Arguments) -> Result<Args> {
        let mut args = Args::default();
        for (passing, value) in arguments {
            let value = self.eval(value)?;
            match passing {
                Passing::Positional => args.positional.push(value),
                Passing::Keyword(name) => args.keywords.push((name.clone(), value)),
                Passing::Items => args.positional.extend(value.to_vec()?),
                Passing::Entries => {
                    for (name, value) in value.dict()?.iter().take(MAX_ARGUMENTS + 1) {
                        meter::copy(name.str()?.len())?;
                        args.keywords.push((name.str()?.into(), value.clone()));
                    }
                }
            }
            if args.positional.len() + args.keywords.len() > MAX_ARGUMENTS {
                return Err(exception!("a call has more than {MAX_ARGUMENTS} arguments"));
            }
        }
        Ok(args)
    }

    pub(super) fn call(&mut self, callee: &Value, args: Args) -> Result<Value> {
        match callee {
            Value::Method(receiver, name) => match &**receiver {
                Value::Loop(handle) => self.loop_method(*handle, name, args),
                Value::Namespace(state) => stateful::call(state, name, args),
                _ => methods::call(receiver, name, args),
            },
            Value::Macro(index, scope) => {
                let source = &self.program.macros[*index];
                self.scoped(*scope, |this| {
                    this.bind_parameters(source, args)?;
                    Buffer::build(|out| this.block(&source.body, out).map(drop))
                })
            }
            Value::Loop(handle) => self.recurse(*handle, &args.one("iterable")?),
            Value::Function("namespace") => {
                Ok(Value::Namespace(self.namespace(functions::dict(args)?)))
            }
            Value::Function("cycler") => stateful::cycler(self.namespace(Dict::default()), args),
            Value::Function("joiner") => stateful::joiner(self.namespace(Dict::default()), args),
            Value::Function("strftime_now") => {
                let format = args.one("format")?;
                meter::spend(format.str()?.len() * 8)?;
                let now = *self.now.get_or_insert_with(LocalTime::now);
                Buffer::build(|out| now.strftime(format.str()?, out))
            }
            Value::Function(name) => functions::call(name, args),
            _ => Err(callee.is_not("something to call")),
        }
    }

    fn namespace(&mut self, attributes: Dict) -> Arc<Namespace> {
        if self.namespaces.len() == self.namespaces.capacity() {
            self.namespaces.retain(|namespace| Arc::strong_count(namespace) > 1);
            self.namespaces.reserve(self.namespaces.len());
        }
        Arc::clone(self.namespaces.push_mut(Arc::new(Namespace::new(attributes))))
    }

    fn bind_parameters(&mut self, source: &'a Macro, mut args: Args) -> Result<()> {
        let mut positional = std::mem::take(&mut args.positional).into_iter();
        let mut defaults = Vec::new();
        for (symbol, default) in &source.parameters {
            let name = &self.program.names[*symbol];
            meter::spend(args.keywords.len())?;
            let given = positional.next().or_else(|| args.take(name));
            defaults.extend(default.as_ref().filter(|_| given.is_none()).map(|d| (*symbol, d)));
            self.define(*symbol, given.unwrap_or(Value::Undefined(Missing::Named(name.clone()))))?;
        }
        if source.mentions[CALLER] {
            self.define(CALLER, args.take("caller").unwrap_or(Value::UNDEFINED))?;
        }
        if source.mentions[VARARGS] {
            self.define(VARARGS, Value::tuple(positional.by_ref().collect())?)?;
        }
        if source.mentions[KWARGS] {
            self.define(KWARGS, functions::dict(std::mem::take(&mut args))?.into())?;
        }
        if positional.next().is_some() {
            return Err(exception!(
                "a macro got more than its {} arguments",
                source.parameters.len()
            ));
        }
        args.none()?;
        // Last, because a default may use the other parameters.
        for (symbol, default) in defaults {
            let value = self.eval(default)?;
            self.define(symbol, value)?;
        }
        Ok(())
    }
}
