package main

import (
	"flag"
	"fmt"
	"go/ast"
	"go/build"
	"go/parser"
	"go/token"
	"go/types"
	"io/fs"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/nfsrdma/nfsrdma/internal/ops/activity"
	"github.com/nfsrdma/nfsrdma/internal/ops/admin"
	"github.com/nfsrdma/nfsrdma/internal/ops/doctor"
	"github.com/nfsrdma/nfsrdma/internal/ops/metrics"
)

var recordSurface = flag.Bool("record", false, "add new names to "+surfaceFile)

const (
	surfaceFile = "testdata/surface.txt"
	moduleRoot  = "../.."
)

// TestSurface fails when something that others rely on is lost or changed: the
// exported API, a subcommand, a flag, a metric or a field of JSON. To add new
// names to the list, run
//
//	go test ./cmd/nfsrdmad -run TestSurface -record
//
// That never drops a name. To give one up, delete its line.
func TestSurface(t *testing.T) {
	text, err := os.ReadFile(surfaceFile)
	if err != nil {
		t.Fatal(err)
	}
	recorded := strings.FieldsFunc(string(text), func(r rune) bool { return r == '\n' })
	current := slices.Concat(apiSurface(t), commandSurface(newRootCommand()),
		jsonSurface("status ", reflect.TypeFor[admin.Status]()),
		jsonSurface("doctor ", reflect.TypeFor[doctor.Report]()),
		jsonSurface("top ", reflect.TypeFor[activity.Report]()),
		jsonSurface("limit ", reflect.TypeFor[admin.CapReport]()),
		jsonSurface("locks ", reflect.TypeFor[admin.LockReport]()),
		jsonSurface("cluster ", reflect.TypeFor[admin.ClusterReport]()),
		jsonSurface("bench ", reflect.TypeFor[benchJSON]()))
	current = append(current, metricSurface(t)...)

	for _, name := range without(recorded, current) {
		t.Errorf("lost or changed: %s", name)
	}
	added := without(current, recorded)
	if *recordSurface {
		all := slices.Compact(slices.Sorted(slices.Values(append(recorded, added...))))
		if err := os.WriteFile(surfaceFile, []byte(strings.Join(all, "\n")+"\n"), 0o644); err != nil {
			t.Fatal(err)
		}
	} else if len(added) > 0 {
		t.Errorf("not yet recorded with -record:\n%s", strings.Join(added, "\n"))
	}
}

func without(names, others []string) []string {
	return slices.DeleteFunc(slices.Clone(names), func(name string) bool { return slices.Contains(others, name) })
}

func commandSurface(cmd *cobra.Command) []string {
	names := []string{"command " + cmd.CommandPath()}
	cmd.LocalFlags().VisitAll(func(f *pflag.Flag) {
		if f.Hidden {
			return
		}
		prefix := "flag " + cmd.CommandPath()
		names = append(names, prefix+" --"+f.Name)
		if f.Shorthand != "" {
			names = append(names, prefix+" -"+f.Shorthand)
		}
		if choices := f.Value.Type(); strings.Contains(choices, "|") {
			for choice := range strings.SplitSeq(choices, "|") {
				names = append(names, prefix+" --"+f.Name+"="+choice)
			}
		}
	})
	for _, sub := range cmd.Commands() {
		names = append(names, commandSurface(sub)...)
	}
	return names
}

// metricSurface reads a scrape in which every metric has a series.
func metricSurface(t *testing.T) (names []string) {
	totals := []activity.Total{{Version: "3", Errors: map[string]uint64{"IO": 1}}}
	snapshot := metrics.Snapshot{Calls: totals, Operations: totals, Conditions: []metrics.ExportCondition{{}}}
	usage := map[string]activity.Counts{"any": {}}
	snapshot.Shares.Usage = activity.UsageTotals{Exports: usage, Clients: usage, Users: usage}
	registry := prometheus.NewRegistry()
	registry.MustRegister(prometheus.CollectorFunc(snapshot.Collect))
	families, err := registry.Gather()
	if err != nil {
		t.Fatal(err)
	}
	for _, f := range families {
		var labels []string
		for _, label := range f.GetMetric()[0].GetLabel() {
			labels = append(labels, label.GetName())
		}
		names = append(names, fmt.Sprintf("metric %s %s %v", f.GetName(), strings.ToLower(f.GetType().String()), labels))
	}
	return names
}

func jsonSurface(prefix string, t reflect.Type) (names []string) {
	for t.Kind() == reflect.Pointer || t.Kind() == reflect.Slice {
		t = t.Elem()
	}
	if t.Kind() != reflect.Struct {
		return nil
	}
	for _, f := range reflect.VisibleFields(t) {
		if name, _, _ := strings.Cut(f.Tag.Get("json"), ","); name != "" {
			names = append(append(names, "json "+prefix+name), jsonSurface(prefix+name+".", f.Type)...)
		}
	}
	return names
}

// apiSurface lists the declarations of the public packages, in both builds.
func apiSurface(t *testing.T) (names []string) {
	err := fs.WalkDir(os.DirFS(moduleRoot), ".", func(dir string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.IsDir() || dir == "." {
			return err
		}
		if slices.Contains([]string{"internal", "cmd", "e2e", "examples", "testdata"}, entry.Name()) || entry.Name()[0] == '.' {
			return fs.SkipDir
		}
		static, verbs := packageSurface(t, dir, false), packageSurface(t, dir, true)
		for _, name := range without(verbs, static) {
			names = append(names, name+" (with verbs)")
		}
		for _, name := range static {
			if !slices.Contains(verbs, name) {
				name += " (without verbs)"
			}
			names = append(names, name)
		}
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
	return names
}

func packageSurface(t *testing.T, dir string, withVerbs bool) (names []string) {
	context := build.Default
	if context.CgoEnabled = withVerbs; withVerbs {
		context.BuildTags = []string{"verbs"}
	}
	pkg, _ := context.ImportDir(filepath.Join(moduleRoot, dir), 0) // a directory without Go has no files
	for _, name := range slices.Concat(pkg.GoFiles, pkg.CgoFiles) {
		file, err := parser.ParseFile(token.NewFileSet(), filepath.Join(pkg.Dir, name), nil, parser.SkipObjectResolution)
		if err != nil {
			t.Fatal(err)
		}
		for _, decl := range file.Decls {
			for _, text := range declSurface(decl) {
				names = append(names, "api "+dir+" "+text)
			}
		}
	}
	return names
}

func declSurface(decl ast.Decl) (names []string) {
	switch decl := decl.(type) {
	case *ast.FuncDecl:
		receiver := ""
		if decl.Recv != nil {
			receiver = typeString(decl.Recv.List[0].Type) + "."
		}
		if decl.Name.IsExported() && (receiver == "" || ast.IsExported(strings.TrimPrefix(receiver, "*"))) {
			names = append(names, "func "+receiver+decl.Name.Name+strings.TrimPrefix(typeString(decl.Type), "func"))
		}
	case *ast.GenDecl:
		for _, spec := range decl.Specs {
			switch spec := spec.(type) {
			case *ast.ValueSpec:
				for _, name := range spec.Names {
					if name.IsExported() {
						names = append(names, decl.Tok.String()+" "+name.Name)
					}
				}
			case *ast.TypeSpec:
				if spec.Name.IsExported() {
					names = append(names, typeSurface(spec)...)
				}
			}
		}
	}
	return names
}

// typeSurface lets a struct grow, but not an interface.
func typeSurface(spec *ast.TypeSpec) []string {
	prefix := "type " + spec.Name.Name + " "
	fields, ok := spec.Type.(*ast.StructType)
	if !ok {
		return []string{prefix + typeString(spec.Type)}
	}
	names := []string{prefix + "struct"}
	for _, f := range fields.Fields.List {
		if len(f.Names) == 0 && ast.IsExported(strings.TrimPrefix(typeString(f.Type), "*")) {
			names = append(names, prefix+"embeds "+typeString(f.Type))
		}
		for _, name := range f.Names {
			if name.IsExported() {
				names = append(names, prefix+"field "+name.Name+" "+typeString(f.Type))
			}
		}
	}
	return names
}

// typeString leaves out the names of parameters, on which nobody can rely.
func typeString(expr ast.Expr) string {
	unnamed := func(list *ast.FieldList) {
		if list == nil {
			return
		}
		var fields []*ast.Field
		for _, f := range list.List {
			fields = append(fields, slices.Repeat([]*ast.Field{{Type: f.Type}}, max(len(f.Names), 1))...)
		}
		list.List = fields
	}
	for node := range ast.Preorder(expr) {
		if f, ok := node.(*ast.FuncType); ok {
			unnamed(f.Params)
			unnamed(f.Results)
		}
	}
	return types.ExprString(expr)
}
