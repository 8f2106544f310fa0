//! The parsed document, in which each key and value knows its place in the text.

use std::ops::Range;

use toml::Spanned;
use toml::de::{DeArray, DeTable, DeValue};

use crate::shape::Shape;

pub(super) type Node<'t> = Spanned<DeValue<'t>>;

/// Takes text whose syntax errors have been blanked.
pub(super) fn parse(text: &str) -> Node<'_> {
    let (table, _) = DeTable::parse_recoverable(text);
    Spanned::new(table.span(), DeValue::Table(table.into_inner()))
}

/// The node at a key like `backends.1.name`, or else the nearest one above it that is written.
pub(super) fn find<'n, 't>(root: &'n Node<'t>, key: &str) -> Option<&'n Node<'t>> {
    let nodes = key.split('.').scan(root, |node, step| {
        let value = node.get_ref();
        *node = step.parse().map_or_else(|_| value.get(step), |index: usize| value.get(index))?;
        Some(*node)
    });
    nodes.last()
}

/// A node that was taken out.
pub(super) struct Removed<'t> {
    pub node: Node<'t>,
    pub shape: Shape,
    pub path: Vec<&'static str>,
}

/// Takes out the deepest node below `parent` that lies exactly at `span`.
pub(super) fn remove_at<'t>(
    parent: &mut Node<'t>,
    shape: Shape,
    span: &Range<usize>,
) -> Option<Removed<'t>> {
    match parent.get_mut() {
        DeValue::Table(table) => shape.keys().find_map(|(name, shape)| {
            let node = table.get_mut(name)?;
            let mut removed = match remove_at(node, shape, span) {
                Some(deeper) => deeper,
                None if is_at(node, shape, span) => {
                    Removed { node: table.remove(name)?, shape, path: Vec::new() }
                }
                None => return None,
            };
            removed.path.insert(0, name);
            Some(removed)
        }),
        DeValue::Array(items) => {
            let shape = shape.item()?;
            if let Some(deeper) = items.iter_mut().find_map(|item| remove_at(item, shape, span)) {
                return Some(deeper);
            }
            let index = items.iter().position(|item| is_at(item, shape, span))?;
            let mut all = Vec::from_iter(std::mem::replace(items, DeArray::new()));
            let node = all.remove(index);
            *items = all.into_iter().collect();
            Some(Removed { node, shape, path: Vec::new() })
        }
        _ => None,
    }
}

/// A value that has parts, but no keys of the file's, goes as a whole.
fn is_at(node: &Node, shape: Shape, span: &Range<usize>) -> bool {
    fn has(node: &Node, span: &Range<usize>) -> bool {
        node.span() == *span
            || match node.get_ref() {
                DeValue::Table(table) => {
                    table.iter().any(|(key, value)| key.span() == *span || has(value, span))
                }
                DeValue::Array(items) => items.iter().any(|item| has(item, span)),
                _ => false,
            }
    }
    if shape.one().is_section() { node.span() == *span } else { has(node, span) }
}
