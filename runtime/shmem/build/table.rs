//! Reads the table, whose first lines describe its format. A mistake in it fails the build.

use std::collections::HashMap;

use heck::ToUpperCamelCase;

#[derive(Clone, Copy)]
pub(crate) struct Type<'a> {
    pub(crate) name: &'a str,
    pub(crate) c: &'a str,
    pub(crate) rust: &'a str,
}

/// Routines that exist for the same types.
pub(crate) struct Family<'a> {
    pub(crate) title: &'a str,
    pub(crate) types: Vec<Type<'a>>,
    pub(crate) has_contexts: bool,
    pub(crate) is_generic: bool,
    pub(crate) routines: Vec<Routine<'a>>,
}

pub(crate) struct Routine<'a> {
    pub(crate) output: &'a str,
    /// What follows `shmem_` or `shmem_ctx_`, with `NAME` for the type's name.
    pub(crate) name: String,
    /// In C, without a context.
    pub(crate) parameters: &'a str,
    pub(crate) expression: String,
}

impl Family<'_> {
    /// The forms of each routine: how its name and its parameters begin.
    pub(crate) fn forms(&self) -> &'static [(&'static str, &'static str)] {
        &[("shmem_", ""), ("shmem_ctx_", "shmem_ctx_t ctx, ")][..1 + usize::from(self.has_contexts)]
    }
}

impl Routine<'_> {
    pub(crate) fn takes_team(&self) -> bool {
        self.parameters.starts_with("shmem_team_t")
    }
}

pub(crate) fn parse(table: &str) -> Vec<Family<'_>> {
    let mut sets: HashMap<&str, Vec<Type>> = HashMap::new();
    let mut families = Vec::new();
    let mut lines = table.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    while let Some(line) = lines.next() {
        let (kind, rest) = cut(line, ' ');
        let types = |names: &str| names.split(' ').flat_map(|name| sets[name].clone()).collect();
        match (kind, &rest.split('|').map(str::trim).collect::<Vec<_>>()[..]) {
            ("type", &[name, c, rust]) => _ = sets.insert(name, vec![Type { name, c, rust }]),
            ("set", &[name, names]) => _ = sets.insert(name, types(names)),
            ("family", &[title, names, marks]) => families.push(Family {
                title,
                types: types(names),
                has_contexts: marks.contains("ctx"),
                is_generic: marks.contains("generic"),
                routines: Vec::new(),
            }),
            (output, _) => {
                let expression = lines.next().expect("an expression follows each prototype");
                let family = families.last_mut().expect("each routine is in a family");
                family.routines.extend(routines(output, rest, expression.trim()));
            }
        }
    }
    families
}

/// One routine for each word between the braces in the name, or one if there are none.
fn routines<'a>(output: &'a str, prototype: &'a str, expression: &str) -> Vec<Routine<'a>> {
    let (name, parameters) = cut(prototype.trim_end_matches(')'), '(');
    let (before, rest) = name.split_once('{').unwrap_or((name, "}"));
    let (words, after) = cut(rest, '}');
    let routine = |word: &str| Routine {
        output,
        name: format!("{before}{word}{after}"),
        parameters,
        expression: expression.replace("{}", &word.to_upper_camel_case()),
    };
    words.split(',').map(routine).collect()
}

fn cut(text: &str, at: char) -> (&str, &str) {
    text.split_once(at).unwrap_or_else(|| panic!("routines.txt: no {at:?} in {text:?}"))
}
