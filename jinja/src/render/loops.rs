//! `for`, and the `loop` object.
//!
//! A loop's `if` is tested as late as Jinja tests it, since the body may change a namespace that
//! it reads. Only `loop.last`, `loop.length` and their like make it run ahead.

use std::collections::VecDeque;
use std::sync::Arc;

use super::{Flow, Renderer};
use crate::ast::{LOOP, Loop};
use crate::python::meter::TrackedMemory;
use crate::python::{
    Args, Buffer, Handle, Iter, Missing, Result, Text, Value, exception, operators,
};

pub struct ActiveLoop<'a> {
    serial: u32,
    source: &'a Loop,
    /// The scope around the loop.
    scope: Option<Handle>,
    depth: usize,
    items: Iter,
    /// Items that passed the condition and have not had their turn.
    ahead: VecDeque<Value>,
    memory: TrackedMemory,
    /// The number of turns begun.
    turn: usize,
    previous: Value,
    current: Value,
    last_changed: Value,
}

impl<'a> Renderer<'a> {
    pub(super) fn run_loop(
        &mut self,
        source: &'a Loop,
        items: &Value,
        scope: Option<Handle>,
        depth: usize,
        out: &mut Buffer,
    ) -> Result<Flow> {
        let handle = self.handle(self.loops.len());
        self.loops.push(ActiveLoop {
            serial: handle.serial,
            source,
            scope,
            depth,
            items: items.iter()?,
            ahead: VecDeque::new(),
            memory: TrackedMemory::default(),
            turn: 0,
            previous: Value::UNDEFINED,
            current: Value::UNDEFINED,
            last_changed: Value::UNDEFINED,
        });
        // Jinja runs `else` unless some turn reached the body's end.
        let mut completed = false;
        while let Some(item) = self.begin_turn(handle)? {
            let flow = self.scoped(scope, |this| {
                this.define(LOOP, Value::Loop(handle))?;
                this.assign(&source.target, item)?;
                this.block(&source.body, out)
            })?;
            match flow {
                Flow::Next => completed = true,
                Flow::Continue => {}
                Flow::Break => break,
            }
        }
        self.loops.pop();
        if completed {
            return Ok(Flow::Next);
        }
        self.scoped(scope, |this| this.block(&source.otherwise, out))
    }

    fn running(&mut self, handle: Handle) -> Result<&mut ActiveLoop<'a>> {
        let running =
            self.loops.get_mut(handle.index as usize).filter(|r| r.serial == handle.serial);
        running.ok_or_else(|| exception!("`loop` is used after its loop has ended"))
    }

    fn begin_turn(&mut self, handle: Handle) -> Result<Option<Value>> {
        let running = self.look_ahead(handle, 1)?;
        let Some(item) = running.ahead.pop_front() else { return Ok(None) };
        running.turn += 1;
        running.previous = std::mem::replace(&mut running.current, item.clone());
        Ok(Some(item))
    }

    /// Finds the next `count` items, or all that there are.
    fn look_ahead(&mut self, handle: Handle, count: usize) -> Result<&mut ActiveLoop<'a>> {
        loop {
            let running = self.running(handle)?;
            let (source, scope) = (running.source, running.scope);
            let next = if running.ahead.len() < count { running.items.next() } else { None };
            let Some(item) = next.transpose()? else { return self.running(handle) };
            let passes = match &source.condition {
                None => true,
                Some(condition) => self.scoped(scope, |this| {
                    this.assign(&source.target, item.clone())?;
                    Ok(this.eval(condition)?.is_true())
                })?,
            };
            if passes {
                let running = self.running(handle)?;
                running.ahead.push_back(item);
                running.memory.set(running.ahead.capacity() * size_of::<Value>());
            }
        }
    }

    pub(super) fn loop_attribute(&mut self, handle: Handle, name: &Text) -> Result<Value> {
        let needed = match &**name {
            "last" | "nextitem" => 1,
            "length" | "revindex" | "revindex0" => usize::MAX,
            _ => 0,
        };
        let ActiveLoop { turn, depth, ahead, previous, .. } = self.look_ahead(handle, needed)?;
        let method = |name| Value::Method(Arc::new(Value::Loop(handle)), name);
        Ok(match &**name {
            "index" => (*turn).into(),
            "index0" => (*turn - 1).into(),
            "first" => (*turn == 1).into(),
            "last" => ahead.is_empty().into(),
            "length" => (*turn + ahead.len()).into(),
            "revindex" => (ahead.len() + 1).into(),
            "revindex0" => ahead.len().into(),
            "previtem" => previous.clone(),
            "nextitem" => ahead.front().cloned().unwrap_or(Value::UNDEFINED),
            "depth" => (*depth + 1).into(),
            "depth0" => (*depth).into(),
            "cycle" => method("cycle"),
            "changed" => method("changed"),
            _ => Value::Undefined(Missing::Named(name.clone())),
        })
    }

    pub(super) fn loop_method(
        &mut self,
        handle: Handle,
        name: &str,
        mut args: Args,
    ) -> Result<Value> {
        let mut values = std::mem::take(&mut args.positional);
        args.none()?;
        let running = self.running(handle)?;
        if name == "cycle" {
            let index = (running.turn - 1).checked_rem(values.len());
            return Ok(
                values.swap_remove(index.ok_or_else(|| exception!("nothing to cycle through"))?)
            );
        }
        let values = Value::tuple(values)?;
        let before = std::mem::replace(&mut running.last_changed, values.clone());
        Ok((!operators::equal(&before, &values)?).into())
    }

    /// `loop(items)`.
    pub(super) fn recurse(&mut self, handle: Handle, items: &Value) -> Result<Value> {
        let &mut ActiveLoop { source, scope, depth, .. } = self.running(handle)?;
        if !source.recursive {
            return Err(exception!("only a loop marked `recursive` can be called"));
        }
        Buffer::build(|out| self.run_loop(source, items, scope, depth + 1, out).map(drop))
    }
}
