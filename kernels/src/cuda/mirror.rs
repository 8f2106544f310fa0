//! Structs that Rust fills and kernels read.
//!
//! Each has a twin of the same name in `cu/`. A kernel is compiled together with assertions that the
//! two agree in every field's name, type and offset, so one that differs is never launched.

use std::marker::PhantomData;

use super::driver::Address;

/// A type with a twin in CUDA C++.
pub trait Mirrored: Copy {
    /// Adds the conditions under which the C++ type `twin` is that twin.
    fn conditions(twin: &str, all: &mut Vec<String>);
}

/// The one argument of a kernel.
pub trait Parameters: Mirrored {
    const KERNEL: &str;

    /// C++ that compiles only if the kernel takes this.
    fn assertions() -> String {
        let mut all = Vec::new();
        Self::conditions(&format!("Argument<decltype({})>::type", Self::KERNEL), &mut all);
        all.iter().map(|it| format!("static_assert({it}, \"Rust and CUDA differ\");\n")).collect()
    }
}

/// Declares structs with twins. One that is `for` a kernel is its [`Parameters`].
macro_rules! mirrored {
    ($($(#[$meta:meta])* $vis:vis struct $name:ident $(for $kernel:literal)? {
        $($(#[$field_meta:meta])* $field_vis:vis $field:ident: $type:ty,)*
    })*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy)]
        #[repr(C)]
        $vis struct $name {
            $($(#[$field_meta])* $field_vis $field: $type,)*
        }

        impl $crate::cuda::mirror::Mirrored for $name {
            fn conditions(twin: &str, all: &mut Vec<String>) {
                let name = stringify!($name);
                all.push(format!("same<{twin}, {name}> && sizeof({name}) == {}", size_of::<Self>()));
                $(
                    let (field, offset) = (stringify!($field), std::mem::offset_of!(Self, $field));
                    all.push(format!("OFFSET_OF({name}, {field}) == {offset}"));
                    <$type as $crate::cuda::mirror::Mirrored>::conditions(&format!("decltype({name}::{field})"), all);
                )*
            }
        }

        $(impl $crate::cuda::mirror::Parameters for $name {
            const KERNEL: &str = $kernel;
        })?
    )*};
}
pub(super) use mirrored;

/// The address of structs with twins.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct Array<T>(pub Address, PhantomData<T>);

impl<T> Array<T> {
    pub fn at(address: Address) -> Self {
        Self(address, PhantomData)
    }

    pub fn skip(self, count: usize) -> Self {
        Self::at(self.0 + (count * size_of::<T>()) as Address)
    }
}

impl<T: Mirrored> Mirrored for Array<T> {
    fn conditions(twin: &str, all: &mut Vec<String>) {
        Address::conditions(twin, all);
        T::conditions(&format!("Element<{twin}>::type"), all);
    }
}

impl<T: Mirrored, const N: usize> Mirrored for [T; N] {
    fn conditions(twin: &str, all: &mut Vec<String>) {
        all.push(format!("sizeof({twin}) == {}", size_of::<Self>()));
        T::conditions(&format!("Element<{twin}>::type"), all);
    }
}

impl Mirrored for Address {
    fn conditions(twin: &str, all: &mut Vec<String>) {
        all.push(format!("is_address<{twin}>"));
    }
}

impl Mirrored for u32 {
    fn conditions(twin: &str, all: &mut Vec<String>) {
        all.push(format!("same<{twin}, u32> || same<{twin}, int>"));
    }
}

impl Mirrored for i32 {
    fn conditions(twin: &str, all: &mut Vec<String>) {
        all.push(format!("same<{twin}, int>"));
    }
}

impl Mirrored for f32 {
    fn conditions(twin: &str, all: &mut Vec<String>) {
        all.push(format!("same<{twin}, float>"));
    }
}
