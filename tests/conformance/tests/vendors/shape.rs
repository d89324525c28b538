//! Reduces a Rust function type to what C's calling convention and the vendor care about.

/// The parameters of the type that Rust prints as `signature`, and then its result.
pub fn shape(signature: &str) -> Vec<String> {
    let (_, rest) = signature.split_once('(').unwrap();
    let (parameters, result) = rest.split_once(") -> ").unwrap();
    let types = parameters.split(", ").filter(|name| !name.is_empty());
    types.chain([result]).map(reduce).collect()
}

fn reduce(name: &str) -> String {
    let last = |name: &str| name.rsplit("::").next().unwrap().to_owned();
    let reduced = match name.strip_prefix("*mut ").or(name.strip_prefix("*const ")) {
        Some(inner) if inner.starts_with('*') => return reduce(inner) + "*",
        Some(inner) => match &*last(inner) {
            "c_void" => "address",
            "CUstream_st" | "ihipStream_t" => "stream",
            "CUevent_st" | "ihipEvent_t" => "event",
            "CUctx_st" => "context",
            _ => return reduce(inner) + "*",
        },
        None => match &*last(name) {
            "u64" => "address",
            "usize" => "size",
            "f32" => "float",
            "i8" | "u8" => "char",
            "i32" | "cudaError_enum" | "hipError_t" => "int",
            "u32"
            | "CUdevice_attribute_enum"
            | "CUmem_advise_enum"
            | "CUpointer_attribute_enum"
            | "CUstreamCaptureMode_enum"
            | "CUstreamCaptureStatus_enum"
            | "hipDeviceAttribute_t"
            | "hipMemcpyKind"
            | "hipMemoryAdvise"
            | "hipStreamCaptureMode"
            | "hipStreamCaptureStatus" => "unsigned",
            "Stream" => "stream",
            "Event" => "event",
            "Context" => "context",
            "CopyAttributes" | "PointerAttributes" | "hipPointerAttribute_t" => "struct",
            "i64" => "long",
            own @ ("PackageVersion"
            | "Handle"
            | "Extension"
            | "FlagsDesc"
            | "DeviceProperties"
            | "PciProperties"
            | "AllocationProperties") => return own.to_owned(),
            unknown => panic!("no rule for the type {unknown}"),
        },
    };
    reduced.to_owned()
}
