package main

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"log"
	"os"
	"path"
	"path/filepath"
	"reflect"
	"slices"
	"strconv"
	"strings"
)

const metaV1 = "k8s.io/apimachinery/pkg/apis/meta/v1"

// The types that write their own JSON, and the table's word for each.
var special = map[string]string{
	metaV1 + ".Time":                                  "time",
	metaV1 + ".MicroTime":                             "microtime",
	metaV1 + ".FieldsV1":                              "json",
	"k8s.io/apimachinery/pkg/runtime.RawExtension":    "json",
	"k8s.io/apimachinery/pkg/api/resource.Quantity":   "quantity",
	"k8s.io/apimachinery/pkg/util/intstr.IntOrString": "intorstring",
}

// A release is one version of the modules in Go's module cache. Nothing is compiled, so this
// reads releases that need a newer Go too.
type release struct {
	cache, version string
	packages       map[string]*goPackage
}

type goPackage struct {
	group string
	types map[string]*goType
	// The names of the types that have a MarshalJSON method.
	marshalers map[string]bool
}

type goType struct {
	release    *release
	pkg, name  string
	file       *ast.File
	definition ast.Expr
}

// A goField is what one release says of one field.
type goField struct {
	number int
	// Empty for an embedded struct, whose members JSON lifts into the parent.
	name string
	// "one", "list" or "map".
	shape string
	// A word of the table, unless the values are structs.
	scalar              string
	message             *goType
	omitsZero, nullable bool
	// The values have a kind and an apiVersion in JSON, which protobuf leaves out.
	hasKind bool
}

func (r *release) dir(importPath string) string {
	parts := strings.SplitN(importPath+"/", "/", 3)
	return filepath.Join(r.cache, parts[0], parts[1]+"@"+r.version, parts[2])
}

func (r *release) load(importPath string) *goPackage {
	if loaded := r.packages[importPath]; loaded != nil {
		return loaded
	}
	loaded := &goPackage{types: map[string]*goType{}, marshalers: map[string]bool{}}
	r.packages[importPath] = loaded
	entries, err := os.ReadDir(r.dir(importPath))
	if err != nil {
		log.Fatal(err)
	}
	for _, entry := range entries {
		name := entry.Name()
		if !strings.HasSuffix(name, ".go") || strings.HasSuffix(name, "_test.go") || strings.Contains(name, "generated") {
			continue
		}
		file, err := parser.ParseFile(token.NewFileSet(), filepath.Join(r.dir(importPath), name), nil, parser.SkipObjectResolution)
		if err != nil {
			log.Fatal(err)
		}
		ast.Inspect(file, func(node ast.Node) bool {
			switch node := node.(type) {
			case *ast.TypeSpec:
				loaded.types[node.Name.Name] = &goType{r, importPath, node.Name.Name, file, node.Type}
			case *ast.ValueSpec:
				if node.Names[0].Name == "GroupName" {
					loaded.group = unquote(node.Values[0].(*ast.BasicLit))
				}
			case *ast.FuncDecl:
				if node.Name.Name == "MarshalJSON" && node.Recv != nil {
					receiver, _ := withoutPointer(node.Recv.List[0].Type)
					loaded.marshalers[fmt.Sprint(receiver)] = true
				}
				return false
			}
			return true
		})
	}
	return loaded
}

// kinds gives each kind that can be listed, by its apiVersion and name. Alpha versions are left
// out: they may give a number another meaning, and nothing on the wire would show it.
func (r *release) kinds() map[string]*goType {
	meta := r.load(metaV1).types
	kinds := map[string]*goType{
		"v1 Status":                            meta["Status"],
		"meta.k8s.io/v1 PartialObjectMetadata": meta["PartialObjectMetadata"],
	}
	registers, _ := filepath.Glob(filepath.Join(r.dir("k8s.io/api"), "*", "v*", "register.go"))
	for _, register := range registers {
		dir := filepath.Dir(register)
		group, version := filepath.Base(filepath.Dir(dir)), filepath.Base(dir)
		if strings.Contains(version, "alpha") || group == "apidiscovery" {
			continue
		}
		pkg := r.load(path.Join("k8s.io/api", group, version))
		for name, kind := range pkg.types {
			if list := pkg.types[name+"List"]; list != nil && list.isStruct() && kind.isStruct() {
				kinds[path.Join(pkg.group, version)+" "+name] = kind
			}
		}
	}
	return kinds
}

func (t *goType) isStruct() bool {
	_, is := t.definition.(*ast.StructType)
	return is
}

func (t *goType) declaredFields() []*ast.Field {
	return t.definition.(*ast.StructType).Fields.List
}

func isTypeMeta(declared *ast.Field) bool {
	name := declared.Type
	if qualified, is := name.(*ast.SelectorExpr); is {
		name = qualified.Sel
	}
	return fmt.Sprint(name) == "TypeMeta"
}

// Such as core/v1.Pod.
func (t *goType) String() string {
	return path.Base(path.Dir(t.pkg)) + "/" + path.Base(t.pkg) + "." + t.name
}

// fields gives a struct's fields in the order in which JSON has them.
func (t *goType) fields() []goField {
	var fields []goField
	for _, declared := range t.declaredFields() {
		// The envelope carries the kind and the apiVersion.
		if isTypeMeta(declared) {
			continue
		}
		if declared.Tag == nil {
			t.refuse("a field has no tags")
		}
		tag := reflect.StructTag(unquote(declared.Tag))
		json, protobuf := strings.Split(tag.Get("json"), ","), strings.Split(tag.Get("protobuf"), ",")
		if len(protobuf) < 2 || json[0] == "-" || (json[0] == "" && declared.Names != nil) || slices.Contains(json[1:], "string") {
			t.refuse("JSON and protobuf do not both have the field tagged " + string(tag))
		}
		number, err := strconv.Atoi(protobuf[1])
		if err != nil {
			t.refuse(err.Error())
		}
		field := goField{number: number, name: json[0], shape: "one"}
		value, isPointer := withoutPointer(declared.Type)
		t.describe(value, &field)
		// No tag says whether the server fills these in. It does for a StatefulSet's claims.
		field.hasKind = field.message != nil && slices.ContainsFunc(field.message.declaredFields(), isTypeMeta)
		if field.hasKind && field.name != "volumeClaimTemplates" {
			t.refuse(field.name + " may or may not have a kind")
		}

		omitEmpty, omitZero := slices.Contains(json[1:], "omitempty"), slices.Contains(json[1:], "omitzero")
		isPlain := slices.Contains([]string{"string", "bool", "int32", "int64", "bytes"}, field.scalar)
		switch {
		case isPointer || field.shape != "one":
			field.nullable = !omitEmpty && !omitZero
		case isPlain:
			field.omitsZero = omitEmpty || omitZero
			field.nullable = field.scalar == "bytes" && !field.omitsZero
		case omitZero && field.scalar != "time":
			t.refuse("omitzero on " + field.name)
		default:
			field.omitsZero = omitZero
		}
		fields = append(fields, field)
	}
	return fields
}

// describe follows a type, as it is written in t's file, to its shape and its values.
func (t *goType) describe(written ast.Expr, field *goField) {
	var named *goType
	switch written := written.(type) {
	case *ast.ArrayType:
		switch element := fmt.Sprint(written.Elt); {
		case element == "byte":
			field.scalar = "bytes"
		case field.shape == "map" && element == "string":
			field.scalar = "strings"
		case field.shape == "one":
			field.shape = "list"
			t.describe(written.Elt, field)
		default:
			t.refuse("nested collections in " + field.name)
		}
		return
	case *ast.MapType:
		var key goField
		if t.describe(written.Key, &key); key.scalar != "string" || field.shape != "one" {
			t.refuse("an unusual map in " + field.name)
		}
		field.shape = "map"
		t.describe(written.Value, field)
		return
	case *ast.Ident:
		if slices.Contains([]string{"string", "bool", "int32", "int64"}, written.Name) {
			field.scalar = written.Name
			return
		}
		named = t.release.load(t.pkg).types[written.Name]
	case *ast.SelectorExpr:
		named = t.release.load(t.importPath(fmt.Sprint(written.X))).types[written.Sel.Name]
	}
	if named == nil {
		t.refuse("an unknown type in " + field.name)
	}
	if word, is := special[named.pkg+"."+named.name]; is {
		field.scalar = word
	} else if t.release.load(named.pkg).marshalers[named.name] {
		named.refuse("it writes its own JSON")
	} else if named.isStruct() {
		field.message = named
	} else {
		named.describe(named.definition, field)
	}
}

func (t *goType) importPath(alias string) string {
	for _, imported := range t.file.Imports {
		importPath := unquote(imported.Path)
		if imported.Name != nil && imported.Name.Name == alias || imported.Name == nil && path.Base(importPath) == alias {
			return importPath
		}
	}
	t.refuse("no import is named " + alias)
	return ""
}

// A table that guessed would give wrong values, so anything unforeseen stops the generator.
func (t *goType) refuse(cause string) {
	log.Fatalf("%s in %s: %s", t, t.release.version, cause)
}

func withoutPointer(written ast.Expr) (ast.Expr, bool) {
	if pointer, is := written.(*ast.StarExpr); is {
		return pointer.X, true
	}
	return written, false
}

func unquote(literal *ast.BasicLit) string {
	text, err := strconv.Unquote(literal.Value)
	if err != nil {
		log.Fatal(err)
	}
	return text
}
