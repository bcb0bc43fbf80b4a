//! The API as a cell drives it, against scripted and random engines. A test whose name starts
//! with `case_` stands for a kind of fault that users of other servers have reported.

mod completions;
mod families;
mod hostile;
mod keywords;
mod limits;
mod messages;
mod prompts;
mod requests;
mod responses;
mod schemas;
mod streaming;
mod support;
mod templates;
mod tokens;
mod tools;
mod vectors;
mod vocabularies;
