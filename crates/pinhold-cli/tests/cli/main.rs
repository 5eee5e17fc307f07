//! The `pinhold` program, run as its users run it.

mod arena;
mod bench;
mod doctor;
mod guest;
mod input;
mod live;
mod processes;
mod promised;
mod released;
mod settings;
mod streams;
mod support;
mod top;
mod usage;
