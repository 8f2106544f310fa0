//! Runs a parsed template. This file has the scopes and the statements.

mod calls;
mod eval;
mod loops;

use std::sync::Arc;

use crate::ast::{Block, Program, Statement, Symbol, Target};
use crate::builtins::functions;
use crate::clock::LocalTime;
use crate::python::meter::{self, TrackedMemory};
use crate::python::{Buffer, Dict, Handle, Missing, Namespace, Result, Value, exception, print};

pub fn run(program: &Program, variables: &Dict, now: Option<LocalTime>) -> Result<String> {
    let top = program.names.iter().map(|name| {
        let given = variables.get(name).cloned().or_else(|| functions::find(name));
        given.unwrap_or(Value::Undefined(Missing::Named(name.clone())))
    });
    let mut renderer = Renderer {
        program,
        now,
        top: top.collect(),
        scopes: Vec::new(),
        scope: None,
        loops: Vec::new(),
        serial: 0,
        namespaces: Vec::new(),
    };
    let mut out = Buffer::default();
    renderer.block(&program.body, &mut out)?;
    // An operation that can't fail halfway may have run out of steps.
    meter::spend(0).map(|()| out.into_string())
}

struct Renderer<'a> {
    program: &'a Program,
    now: Option<LocalTime>,
    /// The outermost scope, by symbol.
    top: Vec<Value>,
    scopes: Vec<Scope>,
    /// The innermost scope; `None` at the top level.
    scope: Option<Handle>,
    loops: Vec<loops::ActiveLoop<'a>>,
    serial: u32,
    /// Every live namespace. They can form cycles and endless chains, so the renderer keeps each
    /// alive, and empties them all when it ends.
    namespaces: Vec<Arc<Namespace>>,
}

impl Drop for Renderer<'_> {
    fn drop(&mut self) {
        for namespace in &self.namespaces {
            *namespace.attributes() = Dict::default();
        }
    }
}

struct Scope {
    serial: u32,
    /// The scope around this one in the source, which for a macro is not its caller's.
    parent: Option<Handle>,
    variables: Vec<(Symbol, Value)>,
    memory: TrackedMemory,
}

#[derive(PartialEq)]
enum Flow {
    Next,
    Break,
    Continue,
}

impl<'a> Renderer<'a> {
    fn handle(&mut self, index: usize) -> Handle {
        self.serial += 1;
        Handle { index: index as u32, serial: self.serial }
    }

    fn scoped<T>(
        &mut self,
        parent: Option<Handle>,
        run: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let handle = self.handle(self.scopes.len());
        let (serial, variables, memory) = (handle.serial, Vec::new(), TrackedMemory::default());
        self.scopes.push(Scope { serial, parent, variables, memory });
        let outer = self.scope.replace(handle);
        let result = run(self);
        self.scope = outer;
        self.scopes.pop();
        result
    }

    fn lookup(&self, symbol: Symbol) -> Result<&Value> {
        let mut next = self.scope;
        while let Some(handle) = next {
            let scope =
                self.scopes.get(handle.index as usize).filter(|s| s.serial == handle.serial);
            let scope =
                scope.ok_or_else(|| exception!("a macro outlives the block that defined it"))?;
            meter::copy(scope.variables.len() * 2)?;
            if let Some((_, value)) = scope.variables.iter().find(|(name, _)| *name == symbol) {
                return Ok(value);
            }
            next = scope.parent;
        }
        Ok(&self.top[symbol])
    }

    fn define(&mut self, symbol: Symbol, value: Value) -> Result<()> {
        let Some(scope) = self.scopes.last_mut() else {
            self.top[symbol] = value;
            return Ok(());
        };
        match scope.variables.iter_mut().find(|(name, _)| *name == symbol) {
            Some((_, slot)) => *slot = value,
            None => scope.variables.push((symbol, value)),
        }
        scope.memory.set(size_of_val(&*scope.variables));
        meter::copy(scope.variables.len() * 2)
    }

    fn assign(&mut self, target: &Target, value: Value) -> Result<()> {
        match target {
            Target::Name(symbol) => self.define(*symbol, value),
            Target::Attribute(symbol, name) => match self.lookup(*symbol)? {
                Value::Namespace(namespace) => {
                    namespace.attributes().insert(Value::Str(name.clone()), value)
                }
                other => Err(other.is_not("a namespace to assign to")),
            },
            Target::Tuple(targets) => {
                let items = value.to_vec()?;
                if items.len() != targets.len() {
                    return Err(exception!(
                        "cannot unpack {} values into {}",
                        items.len(),
                        targets.len()
                    ));
                }
                let mut pairs = targets.iter().zip(items);
                meter::nested(|| pairs.try_for_each(|(target, item)| self.assign(target, item)))
            }
        }
    }

    fn block(&mut self, block: &'a Block, out: &mut Buffer) -> Result<Flow> {
        for (statement, line) in block {
            match meter::nested(|| self.statement(statement, out))
                .map_err(|error| error.at(*line))?
            {
                Flow::Next => {}
                flow => return Ok(flow),
            }
        }
        Ok(Flow::Next)
    }

    fn statement(&mut self, statement: &'a Statement, out: &mut Buffer) -> Result<Flow> {
        match statement {
            Statement::Hide(scope) => {
                for &symbol in &self.program.hidden[*scope] {
                    let name = self.program.names[symbol].clone();
                    self.define(symbol, Value::Undefined(Missing::Named(name)))?;
                }
            }
            Statement::Text(text) => out.push(text)?,
            Statement::Print(value) => print::write(out, &self.eval(value)?)?,
            Statement::If(branches, otherwise) => {
                for (condition, block) in branches {
                    if self.eval(condition)?.is_true() {
                        return self.block(block, out);
                    }
                }
                return self.block(otherwise, out);
            }
            Statement::For(index) => {
                let source = &self.program.loops[*index];
                let items = self.eval(&source.items)?;
                return self.run_loop(source, &items, self.scope, 0, out);
            }
            Statement::Set(target, value) => {
                let value = self.eval(value)?;
                self.assign(target, value)?;
            }
            Statement::Capture(target, filters, body) => {
                let mut captured = Buffer::default();
                let flow = self.scoped(self.scope, |this| this.block(body, &mut captured))?;
                if flow != Flow::Next {
                    return Ok(flow);
                }
                let apply = |value, filter| self.apply(filter, value);
                let value = filters.iter().try_fold(captured.into_string().into(), apply)?;
                match target {
                    Some(target) => self.assign(target, value)?,
                    None => out.push(value.str()?)?,
                }
            }
            Statement::With(bindings, body) => {
                let values = self.eval_all(bindings.iter().map(|(_, value)| value))?;
                return self.scoped(self.scope, |this| {
                    for ((target, _), value) in bindings.iter().zip(values) {
                        this.assign(target, value)?;
                    }
                    this.block(body, out)
                });
            }
            Statement::Macro(name, index) => {
                self.define(*name, Value::Macro(*index, self.scope))?
            }
            Statement::Call(callee, arguments, caller) => {
                let (callee, mut args) = (self.eval(callee)?, self.arguments(arguments)?);
                args.keywords.push(("caller".into(), Value::Macro(*caller, self.scope)));
                out.push(self.call(&callee, args)?.str()?)?;
            }
            Statement::Break => return Ok(Flow::Break),
            Statement::Continue => return Ok(Flow::Continue),
        }
        Ok(Flow::Next)
    }
}
