//! Does ahead of time what the interpreter would do for every request: it would copy all headers
//! to read one, build each list, and compile each pattern.

use std::sync::{Arc, LazyLock};

use cel::common::ast::operators as op;
use cel::common::ast::{Expr, LiteralValue};
use cel::context::VariableResolver;
use cel::{Context, Env, IdedExpr, Value};
use http::HeaderMap;
use regex::{Regex, RegexBuilder};

use super::facts::{HAS_HEADER, HEADER, RequestFacts, Variables, all_headers, is_from_body};
use super::unread::{Outcomes, WithoutBody};

/// Matching takes time in proportion to the compiled size.
const MAX_PATTERN_BYTES: usize = 1 << 20;

static STANDARD_FUNCTIONS: LazyLock<Arc<Env>> = LazyLock::new(|| Arc::new(Env::stdlib()));

pub(super) struct Prepared {
    expression: IdedExpr,
    /// Its lists as variables and its patterns as functions, each named for its place.
    constants: Context<'static, 'static>,
    reads_all_headers: bool,
    pub reads_body: bool,
}

impl Prepared {
    /// Takes an expression that has passed the check.
    pub fn new(mut expression: IdedExpr) -> Option<Self> {
        let mut constants = Context::with_env(Arc::clone(&STANDARD_FUNCTIONS));
        rewrite(&mut expression, &mut constants)?;
        let references = expression.references();
        let reads_all_headers = references.has_variable("headers");
        let reads_body = references.variables().into_iter().any(is_from_body);
        Some(Self { expression, constants, reads_all_headers, reads_body })
    }

    pub fn holds(&self, request: &RequestFacts) -> bool {
        let variables = Variables(request);
        let context = self.context(&variables, request.headers);
        matches!(context.resolve(&self.expression), Ok(Value::Bool(true)))
    }

    pub fn without_body(&self, known: &RequestFacts) -> Outcomes {
        let variables = WithoutBody::new(Variables(known));
        variables.outcomes(&self.expression, &self.context(&variables, known.headers))
    }

    fn context<'a>(
        &'a self,
        variables: &'a dyn VariableResolver,
        headers: Option<&'a HeaderMap>,
    ) -> Context<'a, 'a> {
        let mut context = self.constants.new_inner_scope();
        context.set_variable_resolver(variables);
        if self.reads_all_headers {
            context.add_variable_as_val("headers", Box::new(all_headers(headers)));
        }
        context
    }
}

fn rewrite(node: &mut IdedExpr, constants: &mut Context<'static, 'static>) -> Option<()> {
    if let Some(variable) = header_variable(&node.expr) {
        node.expr = Expr::Ident(variable);
        return Some(());
    }
    let own_name = format!("@{}", node.id);
    match &mut node.expr {
        Expr::List(list) if list.elements.iter().all(|it| matches!(it.expr, Expr::Literal(_))) => {
            let list = constants.resolve(node).ok()?;
            constants.add_variable_from_value(&own_name, list);
            node.expr = Expr::Ident(own_name);
        }
        Expr::List(list) => list.elements.iter_mut().try_for_each(|it| rewrite(it, constants))?,
        Expr::Comprehension(each) => {
            rewrite(&mut each.iter_range, constants)?;
            rewrite(&mut each.loop_step, constants)?;
        }
        Expr::Call(call) => {
            if call.func_name == "matches" {
                let pattern = pattern(literal_text(&call.args.pop()?)?).ok()?;
                let matches = move |text: Arc<String>| pattern.is_match(&text);
                constants.add_function(&own_name, matches).ok()?;
                call.args.extend(call.target.take().map(|text| *text));
                call.func_name = own_name;
            }
            let mut parts = call.target.as_deref_mut().into_iter().chain(&mut call.args);
            parts.try_for_each(|part| rewrite(part, constants))?;
        }
        _ => {}
    }
    Some(())
}

/// The variable that stands for an expression which reads one named header.
fn header_variable(expression: &Expr) -> Option<String> {
    let is_headers = |node: &IdedExpr| matches!(&node.expr, Expr::Ident(name) if name == "headers");
    let (kind, name) = match expression {
        Expr::Select(select) if is_headers(&select.operand) => {
            (if select.test { HAS_HEADER } else { HEADER }, select.field.as_str())
        }
        Expr::Call(call) => match (call.func_name.as_str(), &call.args[..]) {
            (op::INDEX, [map, name]) if is_headers(map) => (HEADER, literal_text(name)?),
            (op::IN, [name, map]) if is_headers(map) => (HAS_HEADER, literal_text(name)?),
            _ => return None,
        },
        _ => return None,
    };
    Some(format!("{kind}{name}"))
}

pub(super) fn literal_text(node: &IdedExpr) -> Option<&str> {
    match &node.expr {
        Expr::Literal(LiteralValue::String(text)) => Some(text.inner()),
        _ => None,
    }
}

pub(super) fn pattern(text: &str) -> Result<Regex, regex::Error> {
    RegexBuilder::new(text).size_limit(MAX_PATTERN_BYTES).build()
}
