package xdr

// A Value states its layout once, for both directions: its method passes each field
// to the codec, in order, and may look at the earlier ones to choose the later.
type Value interface{ XDR(*Codec) }

// A Codec either encodes the fields that it is given, or decodes into them. Decoding
// leaves alone the fields that the message lacks, and its byte slices alias the message.
type Codec struct {
	// Decoder holds the message that is being decoded, and the first failure.
	Decoder Decoder
	// Out is what has been encoded.
	Out      []byte
	decoding bool
}

// Encoding returns a codec that appends to dst.
func Encoding(dst []byte) Codec { return Codec{Out: dst} }

// Decoding returns a codec that reads msg.
func Decoding(msg []byte) Codec { return Codec{Decoder: NewDecoder(msg), decoding: true} }

// Append encodes v behind dst. It allocates; v.XDR on a codec that is kept does not.
func Append(dst []byte, v Value) []byte {
	c := Encoding(dst)
	v.XDR(&c)
	return c.Out
}

// Parse decodes the start of msg into v, which should be zero. It allocates as [Append] does.
func Parse(msg []byte, v Value) error {
	c := Decoding(msg)
	v.XDR(&c)
	return c.Decoder.Err()
}

// Require fails the decoding with ErrValue unless ok. An encoder sends what it is given.
func (c *Codec) Require(ok bool) {
	if !ok && c.decoding {
		c.Decoder.Fail(ErrValue)
	}
}

// Uint32 passes an unsigned int or an enum, and returns it.
func Uint32[T ~uint32](c *Codec, v *T) T {
	if c.decoding {
		*v = T(c.Decoder.Uint32())
	} else {
		c.Out = AppendUint32(c.Out, *v)
	}
	return *v
}

// Uint64 passes an unsigned hyper.
func Uint64[T ~uint64](c *Codec, v *T) {
	if c.decoding {
		*v = T(c.Decoder.Uint64())
	} else {
		c.Out = AppendUint64(c.Out, *v)
	}
}

// Bool passes a boolean, or the discriminant of optional data, and returns it.
func Bool(c *Codec, v *bool) bool {
	if c.decoding {
		*v = c.Decoder.Bool()
	} else {
		c.Out = AppendBool(c.Out, *v)
	}
	return *v
}

// Opaque passes opaque data or a string, of at most limit bytes.
func Opaque[T ~[]byte | ~string](c *Codec, v *T, limit int) {
	if c.decoding {
		*v = T(c.Decoder.Opaque(limit))
	} else {
		c.Out = AppendOpaque(c.Out, *v)
	}
}

// Array passes an array of at most limit elements, each by a call of element.
func Array[T any](c *Codec, v *[]T, limit int, element func(*T)) {
	if !c.decoding {
		c.Out = AppendUint32(c.Out, uint32(len(*v)))
	} else if n := c.Decoder.Count(limit, Unit); n > 0 {
		*v = make([]T, n)
	}
	for i := range *v {
		element(&(*v)[i])
	}
}

// List passes a linked list, in which a boolean says whether another element follows.
func List[T any](c *Codec, v *[]T, element func(*T)) {
	for i := 0; Bool(c, new(i < len(*v))); i++ {
		if i == len(*v) {
			*v = append(*v, *new(T))
		}
		element(&(*v)[i])
	}
}
