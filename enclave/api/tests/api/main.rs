//! The API as a cell drives it, against scripted and random engines. A test whose name starts
//! with `case_` stands for a kind of fault that users of other servers have reported.

mod completions;
mod hostile;
mod limits;
mod prompts;
mod requests;
mod schemas;
mod streaming;
mod support;
mod tools;
