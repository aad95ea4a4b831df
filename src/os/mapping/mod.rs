//! Memory that processes share by a name, a path or a descriptor.

#[allow(unsafe_code)]
mod backing;
mod failure;
mod file;
mod open;
mod options;
#[allow(unsafe_code)]
mod view;

pub use backing::reserve;
pub use file::Mapping;
pub use open::unlink;
pub use options::{Access, Mode, Options};
pub use view::MappedView;
