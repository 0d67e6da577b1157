//! The console, in a browser and against a real broker.

mod actions;
mod fixtures;
mod pages;
mod safety;
mod size;
